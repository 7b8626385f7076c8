from bench import gpu


def test_the_gpu_benchmark_runs_at_toy_size(capsys):
    gpu.main(["--size", "toy"])
    rows = [line.strip("| ").split(" | ") for line in capsys.readouterr().out.splitlines() if line.startswith("| ")]
    decode, logprobs = rows[2:4]
    assert decode[0] == "Decode step, batch 8" and decode[5:7] == ["8", "8"]  # both sides did the same work
    assert logprobs[1] == "plain PyTorch" and logprobs[5:7] == ["64", "64"]
