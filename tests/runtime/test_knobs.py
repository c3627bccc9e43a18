import os
import threading

import pytest
from terrazzo import knobs
from terrazzo.runtime.cache import FileCacheManager


def test_code_beats_our_variable_which_beats_tritons(monkeypatch):
    origin = knobs.redis.knob_descriptors["port"].origin_in
    assert (knobs.redis.port, origin(knobs.redis)) == (6379, "default")
    monkeypatch.setenv("TRITON_REDIS_PORT", "1")
    assert (knobs.redis.port, origin(knobs.redis)) == (1, "TRITON_REDIS_PORT")
    monkeypatch.setenv("TERRAZZO_REDIS_PORT", "2")
    assert (knobs.redis.port, origin(knobs.redis)) == (2, "TERRAZZO_REDIS_PORT")
    knobs.redis.port = 3
    assert (knobs.redis.port, origin(knobs.redis)) == (3, "code")
    assert os.environ["TRITON_REDIS_PORT"] == "3" and "TERRAZZO_REDIS_PORT" not in os.environ
    knobs.redis.port = 4
    knobs.redis.port = knobs.env
    assert knobs.redis.port == 2 and os.environ["TRITON_REDIS_PORT"] == "1"


def test_children_see_what_code_set(python):
    knobs.runtime.debug = True
    knobs.cache.manager_class = FileCacheManager
    knobs.cache.max_size = "2M"
    code = "print(knobs.runtime.debug, knobs.cache.manager_class.__name__, knobs.cache.max_size)"
    assert python(code) == f"True FileCacheManager {2 << 20}"


def test_propagation_can_be_switched_off(monkeypatch):
    monkeypatch.setattr(knobs, "propagate_env", False)
    knobs.redis.host = "elsewhere"
    assert knobs.redis.host == "elsewhere" and "TRITON_REDIS_HOST" not in os.environ


def test_scope_restores_values_variables_and_hooks():
    knobs.runtime.num_threads = 2
    chain = knobs.runtime.launch_enter_hook
    with pytest.raises(ZeroDivisionError), knobs.runtime.scope():
        knobs.runtime.num_threads, knobs.runtime.debug = 3, True
        chain.add(print)
        knobs.runtime.jit_cache_hook = print
        raise ZeroDivisionError
    assert knobs.runtime.num_threads == 2 and os.environ["TRITON_NUM_THREADS"] == "2"
    assert not knobs.runtime.debug and not knobs.runtime.jit_cache_hook
    assert knobs.runtime.launch_enter_hook is chain and not chain


def test_a_copy_changes_apart_and_reset_forgets(monkeypatch):
    monkeypatch.setattr(knobs, "propagate_env", False)
    knobs.autotuning.budget = 2
    twin = knobs.autotuning.copy()
    twin.listener.add(print)
    assert twin.budget == 2 and not knobs.autotuning.listener
    assert twin.reset().budget is None and not twin.listener and knobs.autotuning.budget == 2


@pytest.mark.parametrize(
    ("group", "name", "variable", "text", "accepts"),
    [
        ("runtime", "debug", "TRITON_DEBUG", "maybe", "true"),
        ("runtime", "num_threads", "TERRAZZO_NUM_THREADS", "0", "from 1 to"),
        ("redis", "port", "TERRAZZO_REDIS_PORT", "http", "integer"),
        ("redis", "timeout", "TERRAZZO_REDIS_TIMEOUT", "nan", "seconds"),
        ("cache", "max_size", "TERRAZZO_CACHE_MAX_SIZE", "-1", "200M"),
        ("cache", "manager_class", "TRITON_CACHE_MANAGER", "os:nothing", "module:Name"),
        ("cache", "manager_class", "TRITON_CACHE_MANAGER", "os", "module:Name"),
        ("language", "fp32_default", "TRITON_F32_DEFAULT", "fast", "ieee, tf32"),
    ],
)
def test_a_bad_value_names_the_variable_and_what_it_accepts(
    monkeypatch, group, name, variable, text, accepts
):
    with pytest.raises(ValueError, match=f"{name}.*{accepts}"):
        setattr(getattr(knobs, group), name, text)
    monkeypatch.setenv(variable, text)
    with pytest.raises(ValueError, match=f"{variable} cannot be '{text}'.*{accepts}"):
        getattr(getattr(knobs, group), name)


def test_a_chain_calls_in_order_and_may_change_while_it_runs():
    calls = []

    def once():
        calls.append("once")
        knobs.runtime.launch_enter_hook.remove(once)

    for chain in (knobs.runtime.launch_enter_hook, knobs.runtime.launch_exit_hook):
        for function in (once, once, lambda: calls.append("always")):
            chain.add(function)
    knobs.runtime.launch_enter_hook()
    knobs.runtime.launch_enter_hook()
    knobs.runtime.launch_exit_hook()
    assert calls == ["once", "always", "always", "always", "once"]


def test_the_inspection_hook_is_none_or_the_function_itself():
    assert knobs.runtime.add_stages_inspection_hook is None
    with knobs.runtime.scope():
        knobs.runtime.add_stages_inspection_hook = print
        assert knobs.runtime.copy().add_stages_inspection_hook is print
        assert knobs.runtime.copy().reset().add_stages_inspection_hook is None
        with pytest.raises(TypeError, match="must be callable"):
            knobs.runtime.add_stages_inspection_hook = 1
    assert knobs.runtime.add_stages_inspection_hook is None


def test_pinned_settings_hold_for_one_thread():
    seen = []
    knobs.language.default_fp_fusion = False
    with knobs.pinned({"language.fp32_default": "tf32"}):
        other = threading.Thread(target=lambda: seen.append(knobs.code_settings()))
        other.start()
        other.join()
        seen.append(knobs.code_settings())
    assert seen == [{"language.default_fp_fusion": False}, {"language.fp32_default": "tf32"}]
