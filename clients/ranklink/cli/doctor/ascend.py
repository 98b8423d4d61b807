"""Ascend NPUs, as a rank started from this shell would find them."""

from collections.abc import Iterator

from ranklink import _native, npus
from ranklink._base.environment import variable
from ranklink.cli.doctor.finding import Finding, ok, text_and_fix, warning
from ranklink.errors import Unavailable

_ACCESS = "check the NPU driver with `npu-smi info`, and let this user open /dev/davinci*"


def check() -> Iterator[Finding]:
    if not npus.has_device():
        yield ok("ascend.none", "this host has no Ascend NPU")
        return
    try:
        visible = _native.visible_npus()
    except Unavailable as error:
        yield warning("ascend.unavailable", *text_and_fix(str(error), _ACCESS))
        return
    if not visible:
        yield warning("ascend.unavailable", "CANN finds no NPU", _ACCESS)
    nics = npus.list_nics()
    for npu in visible:
        if addresses := ", ".join(nic.address for nic in nics if nic.physical_id == npu):
            yield ok("ascend.ok", f"NPU {npu} has a NIC at {addresses}")
        else:
            yield warning(
                "ascend.no_address",
                f"{npus.config_file()} gives NPU {npu} no address",
                f"set one with `hccn_tool -i {npu} -ip -s`, or mount that file in this container",
            )
    if not variable("ASCEND_HOME_PATH"):
        yield warning(
            "ascend.no_home",
            "ASCEND_HOME_PATH is not set, and HIXL loads its kernels from there",
            "run CANN's set_env.sh before the job",
        )
    if "expandable_segments:true" in variable("PYTORCH_NPU_ALLOC_CONF").replace(" ", "").lower():
        yield warning(
            "ascend.expandable",
            "tensors in expandable segments are staged through the host",
            "remove expandable_segments from PYTORCH_NPU_ALLOC_CONF",
        )
