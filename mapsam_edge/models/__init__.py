"""The networks, their checkpoints and their export. This module must import nothing."""
