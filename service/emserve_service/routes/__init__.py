"""The endpoints, one module to a resource."""
