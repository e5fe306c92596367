async def test_a_jetsons_status_says_that_its_gpu_is_not_supported(bench):
    async def as_jetson(node):
        node.machine.override("/etc/nv_tegra_release", "# R36 (release), REVISION: 4.0")

    node = await bench("none", prepare=as_jetson)
    await node.settled()
    settled = node.condition("Settled")
    assert settled.reason == "NoGPU"
    assert "Jetson (Tegra) board, whose integrated GPU" in settled.message
