"""Test doubles of what needs a GPU. They show that calls follow NVIDIA's rules, not that a GPU accepts them."""
