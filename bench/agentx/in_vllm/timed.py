"""What stands in for the GPU. It relies on the internals of the vLLM version that the tests install."""

import json
import os
import time

import torch
from vllm.distributed.kv_transfer import get_kv_transfer_group, has_kv_transfer_group
from vllm.forward_context import set_forward_context
from vllm.v1.kv_offload.base import OffloadingWorker, TransferResult
from vllm.v1.kv_offload.cpu.shared_offload_region import SharedOffloadRegion
from vllm.v1.kv_offload.tiering.spec import TieringOffloadingSpec
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.worker.cpu_worker import CPUWorker
from vllm.v1.worker.kv_connector_model_runner_mixin import KVConnectorModelRunnerMixin

OUTPUT_TOKEN = 260  # " the"
EMPTY_STEP_S = 0.02
"""While it waits for a transfer, vLLM would otherwise take an empty step every millisecond."""


class TimedWorker(CPUWorker):
    """Sleeps for as long as a step would take on the hardware in `TIMED_HARDWARE`."""

    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self._hardware = json.loads(os.environ["TIMED_HARDWARE"])
        self._prompt_lengths = {}

    def execute_model(self, step):
        due = time.monotonic() + self._seconds(step)
        sampled = self._sample(step)
        if has_kv_transfer_group():
            get_kv_transfer_group().handle_preemptions(step.kv_connector_metadata)
        with (
            set_forward_context(None, self.vllm_config),
            KVConnectorModelRunnerMixin.maybe_get_kv_connector_output(step) as transfers,
        ):
            time.sleep(max(0, due - time.monotonic()))
        return ModelRunnerOutput(
            req_ids=list(sampled),
            req_id_to_index={request: index for index, request in enumerate(sampled)},
            sampled_token_ids=list(sampled.values()),
            kv_connector_output=transfers,
        )

    def _seconds(self, step):
        if not step.num_scheduled_tokens:
            return EMPTY_STEP_S
        return self._hardware["step_s"] + sum(
            self._hardware["step_per_request_s"]
            if tokens == 1
            else tokens / self._hardware["prefill_tokens_per_s"]
            for tokens in step.num_scheduled_tokens.values()
        )

    def _sample(self, step):
        """A request gets a token in each step that takes it to the end of all the tokens that it has."""
        for request in step.finished_req_ids:
            self._prompt_lengths.pop(request, None)
        left = {}
        for new in step.scheduled_new_reqs:
            self._prompt_lengths[new.req_id] = len(new.prompt_token_ids)
            left[new.req_id] = len(new.prompt_token_ids) - new.num_computed_tokens
        running = step.scheduled_cached_reqs
        for index, request in enumerate(running.req_ids):
            length = self._prompt_lengths[request] + running.num_output_tokens[index]
            left[request] = length - running.num_computed_tokens[index]
        return {
            request: [OUTPUT_TOKEN] * (tokens >= left[request])
            for request, tokens in step.num_scheduled_tokens.items()
        }


class HostTier(TieringOffloadingSpec):
    """vLLM's own host tier, but for the copy to and from the GPU."""

    def get_worker(self, caches):
        region = SharedOffloadRegion(
            engine_id=self._engine_id,
            rank=0,
            num_chunks=self.num_chunks,
            kv_bytes_per_chunk=self.kv_bytes_per_chunk,
            cpu_page_size=self.cpu_page_size_per_worker,
        )
        return MemoryCopies(caches, region)


class MemoryCopies(OffloadingWorker):
    """Each copy is finished by the time that it has been submitted."""

    def __init__(self, caches, region):
        self._region = region
        self._finished = []
        self._layers = [
            (
                layer.tensor.view(torch.int8).view(-1, layer.page_size_bytes),
                region.create_next_worker_view(layer.page_size_bytes),
            )
            for layer in caches.tensors
        ]

    def submit_store(self, job, source, target):
        for device, host in self._layers:
            host[_pages(target)] = device[_pages(source)]
        self._finished.append(TransferResult(job, True))
        return True

    def submit_load(self, job, source, target):
        for device, host in self._layers:
            device[_pages(target)] = host[_pages(source)]
        self._finished.append(TransferResult(job, True))
        return True

    def get_finished(self):
        finished, self._finished = self._finished, []
        return finished

    def wait(self, jobs):
        pass

    def shutdown(self):
        self._layers.clear()
        self._region.cleanup()


def _pages(spec):
    return torch.as_tensor(spec.block_ids).long()
