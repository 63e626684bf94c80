"""aiperf's AgentX scenario against real vLLM servers with a timed model. docs/results.md has the method.

fleets     the servers and the load of each fleet
run        one router on one fleet, inside namespaces of its own
servers    starting vLLM and reading its counters;  in_vllm/  the code that runs inside vLLM
load       running aiperf and reading its records
predicted  the same run in the simulator
figures    what is measured of either;  report  the tables
"""
