"""Moving from another router: passing requests on to it unchanged, and giving some to pdproxy's own pools."""
