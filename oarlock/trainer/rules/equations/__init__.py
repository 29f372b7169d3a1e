"""Compiling NumPy-style update equations into the step.

Under plain JAX tracing, `value -= ...` would rebind a name and change nothing. So an equation is
called as usual, once per parameter and batch, but on stand-ins (`proxy`) that note each operation
on a `tape`. The tape is the key of the compiled step (`lowering`), and the numbers on it are that
step's inputs, so a changed rate compiles nothing. When the function needs real values, the
`recording` replays its tape on NumPy and the same call goes on from there.
"""

__all__: list[str] = []
