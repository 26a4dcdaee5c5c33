"""What all other folders use: trees by path, argument checks, searches in a state, shardings,
tables, and the switches between platforms.
"""
