"""Programs and uploads through a server on loopback: `python -m benchmarks.remote`.

The zoo's programs run in eager and under `fuse()` on the local device, and under `fuse()` on the
same device through the server. The `thin` ones have all of their layers but tiny tensors, so that
only the host's time counts, as it does for a small batch on a GPU.
"""

import argparse
import contextlib
import functools
import multiprocessing
import socket
import ssl
import statistics
import tempfile
import time
from pathlib import Path
from unittest import mock

import torch

import ruda_fusion
from benchmarks import zoo
from benchmarks.models import from_config
from benchmarks.network import Proxy, Served
from ruda_fusion.remote.identity import ServerIdentity

# The client records a call at its second run, and the server compiles that at its third.
WARM_UP_CALLS = 8
THIN = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4, "vocab_size": 512}
UPLOADED_BYTES = 2**28


def thin_generate(device):
    sizes = THIN | {"num_hidden_layers": 16, "num_key_value_heads": 2}
    net = from_config(device, "LlamaForCausalLM", "LlamaConfig", **sizes)
    options = {"max_new_tokens": 48, "min_new_tokens": 48, "do_sample": False, "pad_token_id": 0}
    ids = torch.randint(5, 500, (1, 64), device=device)
    return zoo.inference(net, device, lambda net, ids: net.generate(ids, **options)), (ids,)


def thin_finetune(device):
    net = from_config(device, "BertForSequenceClassification", "BertConfig", **THIN)
    inputs = torch.randint(5, 500, (2, 8), device=device), torch.arange(2, device=device)
    return zoo.training(net, device, lambda net, ids, y: net(ids, labels=y).loss), inputs


PROGRAMS = {
    own.__name__: own
    for own in (zoo.llama_generate, zoo.bert_finetune, thin_generate, thin_finetune)
}


def warm(build, device, context):
    """A function that returns the milliseconds of one call, which reads its result."""
    torch.manual_seed(0)
    fn, args = build(device)

    def call():
        start = time.perf_counter()
        with context():
            fn(*args).cpu()
        return 1e3 * (time.perf_counter() - start)

    for _ in range(2 if context is contextlib.nullcontext else WARM_UP_CALLS):
        call()
    return call


def local_times(build, device, rounds):
    """The median milliseconds in eager and under `fuse()`, which take turns."""
    calls = [warm(build, device, own) for own in (contextlib.nullcontext, ruda_fusion.fuse)]
    times = [[call() for call in calls] for _ in range(rounds)]
    return [*map(statistics.median, zip(*times, strict=True))]


def race(build, local, remote, rounds, eager, fused):
    # The remote device gets the sizes and the types of the local one.
    is_small = zoo.is_small(local)
    with contextlib.ExitStack() as patches:
        for module in ("benchmarks.sizes", "benchmarks.zoo", "benchmarks.models"):
            patches.enter_context(mock.patch(f"{module}.is_small", lambda _: is_small))
        call = warm(build, str(remote), ruda_fusion.fuse)
        before = torch.remote.stats()
        served = statistics.median(call() for _ in range(rounds))
    after = torch.remote.stats()
    return (
        f"eager {eager:.1f} ms, fused {fused:.1f} ms, remote {served:.1f} ms: {served / eager:.2f} "
        f"of eager, {served / fused:.2f} of fused; a call makes "
        f"{(after.round_trips - before.round_trips) / rounds:.0f} round trips, and sends "
        f"{(after.bytes_sent - before.bytes_sent) / rounds:,.0f} bytes"
    )


def _drain(listener, folder):
    """The far end of a bare TLS socket. It answers after each upload."""
    buffer = bytearray(2**20)
    with ServerIdentity(folder).context.wrap_socket(listener.accept()[0], server_side=True) as own:
        total = 0
        while count := own.recv_into(buffer):
            if not (total := (total + count) % UPLOADED_BYTES):
                own.sendall(b".")


def uploads(remote, folder, rounds):
    """The median rates in MB/s. The first upload of a parameter is hashed and stored."""
    listener, context = (
        socket.create_server(("127.0.0.1", 0)),
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT),
    )
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    multiprocessing.get_context("fork").Process(target=_drain, args=(listener, folder)).start()

    def rate(send):
        start = time.perf_counter()
        send()
        return UPLOADED_BYTES / 1e6 / (time.perf_counter() - start)

    def bare():
        tls.sendall(weights.detach().numpy().data.cast("B"))
        tls.recv(1)

    def through_the_device(tensor):
        kept = tensor.to(remote)
        torch.remote.synchronize()
        return kept

    rates = []
    with listener, context.wrap_socket(socket.create_connection(listener.getsockname())) as tls:
        through_the_device(torch.zeros(UPLOADED_BYTES // 4))  # from now on, that size is a batch's
        for _ in range(rounds):
            weights = torch.nn.Parameter(torch.rand(UPLOADED_BYTES // 4), requires_grad=False)
            sends = (
                functools.partial(through_the_device, own)
                for own in (weights.data, weights, weights)
            )
            rates.append([*map(rate, [bare, *sends])])
    socket_rate, *others = map(statistics.median, zip(*rates, strict=True))
    kinds = zip(("a batch", "new weights", "stored weights"), others, strict=True)
    listed = (f"{name} {own:.0f} MB/s ({own / socket_rate:.0%})" for name, own in kinds)
    return f"a bare TLS socket {socket_rate:.0f} MB/s, {', '.join(listed)}"


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"uploads, {', '.join(PROGRAMS)}")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--delay", type=float, default=0, help="milliseconds for a round trip")
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()
    if unknown := {*options.names} - {"uploads", *PROGRAMS}:
        parser.error(f"there is no {', '.join(sorted(unknown))}")
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        ticket = stack.enter_context(Served(folder, device=options.device)).ticket
        if options.delay:
            ticket = stack.enter_context(Proxy(ticket, options.delay / 1e3)).ticket
        names, device, rounds = (
            options.names or ["uploads", *PROGRAMS],
            options.device,
            options.rounds,
        )
        # These come first, since no backward pass runs on a local GPU once there is a remote one.
        local = {
            own: local_times(PROGRAMS[own], device, rounds) for own in names if own in PROGRAMS
        }
        remote = ruda_fusion.device(ticket)
        for name in names:
            if name == "uploads":
                print(f"uploads: {uploads(remote, folder / 'bare', rounds)}")
            else:
                print(f"{name}: {race(PROGRAMS[name], device, remote, rounds, *local[name])}")


if __name__ == "__main__":
    main()
