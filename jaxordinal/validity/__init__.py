"""Domains, exact certificates and sweeps."""
