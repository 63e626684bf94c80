"""Other regions' pdproxy as places to serve a request: sessions go where their cache is."""
