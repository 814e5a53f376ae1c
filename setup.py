"""Install the top-level folders `losses/` and `bridges/` inside `megatron_rl`, where no user module can shadow them."""

from setuptools import find_packages, setup

setup(
    packages=[
        *find_packages(include=["megatron_rl", "megatron_rl.*"]),
        *(f"megatron_rl.{name}" for name in find_packages(include=["losses", "bridges", "bridges.*"])),
    ],
    package_dir={"megatron_rl": "megatron_rl", "megatron_rl.losses": "losses", "megatron_rl.bridges": "bridges"},
    package_data={"megatron_rl": ["py.typed"]},
)
