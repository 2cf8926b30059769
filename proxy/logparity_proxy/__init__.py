"""The proxy: routes, plans and repairs. It knows no backend by name."""
