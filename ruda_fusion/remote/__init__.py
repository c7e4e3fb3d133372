"""Another machine's device: the client behind `device(ticket)`, and `ruda-fusion serve`.

    client.py -> link.py  == TLS, websocket ==>  server.py -> relay.py -> worker.py -> session.py
    commands     resumes                         admits       resumes     a process    runs them

`protocol.py` has the messages and their limits, `codec.py` a trace's encoding, and `ops.py` the ops
that a server runs. A session runs a trace under `fuse()` at first (`lazy.py`), and as one compiled
graph once it repeats (`compiled.py`). The listening process never imports PyTorch.
"""
