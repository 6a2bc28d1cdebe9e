"""Starts local processes as ranks, joins them in a group, and ends them.

`local` is the caller's side, `server` starts the processes, and `rank` is what each one runs. Only
`job` imports torch as it loads, so a command's own process can do without it.
"""
