"""The listeners: the clients' routes and the operator's."""
