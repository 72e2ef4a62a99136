"""All that depends on pylance's private names, JSON forms, bytes and error texts.

tests/test_pylance_contract.py checks each of them against the installed pylance.
"""
