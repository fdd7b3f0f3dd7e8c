"""A lab on loopback for `gpu demo` and the tests: real sshd and tmux, simulated GPUs."""
