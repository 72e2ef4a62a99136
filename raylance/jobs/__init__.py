"""Plans, task bodies and job flows, written once for every engine."""
