# Both replicas of docker-compose.yml read this file.
host: 0.0.0.0
port: 8000
admin_host: 0.0.0.0
admin_port: 29000
redis_url: redis://redis:6379/0

engine: vllm
prefill: [http://prefill-1:8000, http://prefill-2:8000]
decode: [http://decode-1:8000, http://decode-2:8000]
