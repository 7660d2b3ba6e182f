"""Divides the host's memory and the disk, once the device's share is settled and before anything is loaded.

In order of need: what the device's plan leaves to the host, the least that the n-gram table needs, the experts, the
host tier of the prefix cache, and then the whole table. A token reads megabytes of experts, and kilobytes of that.
"""

import os
from dataclasses import replace

from ..backend.control_groups import ControlGroups
from ..errors import DeviceError, RequestError
from ..ngrams.table_plan import TablePlan, final_plan, least_plan
from ..offload import store_plan
from ..offload.layout import OffloadLayout
from ..offload.store_plan import StorePlan
from ..sizes import size_text
from .offloading import plan_homes
from .options import EngineOptions
from .plan import Plan
from .workspace import Workspace

_USUAL_HOST_BYTES, _USUAL_HOST_STATES = 8 << 30, 8


def plan_host(plan: Plan, workspace: Workspace, options: EngineOptions) -> Plan:
    """Raises if the machine is too small, with the flags that would help."""
    offload, ngrams = workspace.offload, workspace.ngrams
    plan = replace(plan, staging=ngrams.staging_bytes if ngrams else 0)
    taken = plan.host_total + (0 if workspace.device.is_gpu else plan.total)
    free = max(store_plan.free_memory() - taken, 0)
    if ngrams:
        left = max(free - (options.host_cache_capacity or 0), 0)
        plan = replace(plan, ngrams=least_plan(ngrams.table, options.ngram_residency, options.ngram_cache, left))
    store = None
    if offload and plan.experts:
        store = _plan_store(offload.layout, options, taken, plan.ngrams)
        plan = replace(
            plan, experts=replace(plan.experts, store=store), staging=plan.staging + offload.layout.mapped.nbytes
        )
    if plan.reuses:
        plan = replace(plan, host_cache=_host_cache_bytes(options, plan, workspace))
    if plan.ngrams:
        spare = max(store_plan.spare_of(free) - plan.host_cache - (store.host_bytes if store else 0), 0)
        table = final_plan(plan.ngrams, options.ngram_residency, spare, options.expert_folder, plan.disk_total)
        plan = replace(plan, ngrams=table)
    return plan


def _plan_store(layout: OffloadLayout, options: EngineOptions, taken: int, table: TablePlan | None) -> StorePlan:
    try:
        return plan_homes(layout, options, taken + (table.host_bytes if table else 0))
    except (DeviceError, RequestError) as error:
        if table and options.ngram_residency == "mapped":
            error.args = (f"{error}. --ngram-residency stream would free {size_text(table.host_bytes)} of host memory",)
        raise


def _host_cache_bytes(options: EngineOptions, plan: Plan, workspace: Workspace) -> int:
    installed = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    memory, _ = ControlGroups().limit_memory(installed, installed)
    if (asked := options.host_cache_capacity) is not None:
        if asked > memory:
            message = f"--host-cache-capacity {size_text(asked)} exceeds this machine's {size_text(memory)} of memory"
            raise RequestError(message, "host_cache_capacity")
        return asked
    if not workspace.device.is_gpu:  # its pool is host memory already
        return 0
    usual = _USUAL_HOST_BYTES + _USUAL_HOST_STATES * workspace.slots.block_bytes
    return min(usual, max(memory - plan.host_total, 0) // 4)
