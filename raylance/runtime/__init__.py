"""Runs tasks on threads or on Ray: engines, retries, cancellation and memory limits."""
