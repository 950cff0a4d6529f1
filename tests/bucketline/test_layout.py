"""Keys and URLs, against the libraries that define them."""

import fakeredis
import pytest
import redis
from celery import Celery
from hypothesis import given
from hypothesis import strategies as st
from kombu.transport.redis import Channel

from bucketline import Client
from bucketline.address import Address
from bucketline.layout import Layout

BROKER = Address.parse("redis://localhost")
words = st.text("a1:_-.'\\\n\x06é", max_size=3)
steps = st.sets(st.integers(0, 12), min_size=1).map(sorted)


@given(words, steps, words, st.integers(0, 9))
def test_a_priority_has_the_list_that_kombu_gives_it(prefix, steps, sep, priority):
    options = {"global_keyprefix": prefix, "priority_steps": steps, "sep": sep}
    layout, channel = Layout.of(BROKER, None, options, {}), Channel.__new__(Channel)
    vars(channel).update(options)
    key = layout.list_for("jobs", priority)
    assert key == prefix + channel._q_for_pri("jobs", priority)
    assert key in layout.lists("jobs").values()
    assert layout.queue_of(key) == "jobs"


@given(words)
def test_a_result_has_the_key_that_celery_gives_it_in_python_and_in_lua(prefix):
    options = {"global_keyprefix": prefix}
    app = Celery(backend="redis://", set_as_current=False, result_backend_transport_options=options)
    layout, key = Layout.of(BROKER, None, {}, options), app.backend.get_key_for_task("id")
    assert (layout.results + "id").encode() == key
    assert fakeredis.FakeRedis().eval(layout.lua + "return RESULT .. 'id'", 0) == key


@pytest.mark.parametrize(
    "url",
    [
        "redis://host/3?socket_timeout=2.5&health_check_interval=10&client_name=a@b",
        "redis://host:7000?db=4&password=p%40ss&username=me",
        "REDIS://me:p@ss@[::1]:7000/1",
        "rediss://host?ssl_cert_reqs=optional&ssl_check_hostname=false&ssl_ciphers=HIGH",
        "unix://me:word@/run/redis@6.sock?db=2",
    ],
)
def test_a_url_means_what_it_does_to_redis_py(url):
    theirs = redis.ConnectionPool.from_url(url)
    for ours in (Address.parse(url).connect(), Address.parse(url).connect_async()):
        pool, given = ours.connection_pool, redis.connection.parse_url(url)
        given.pop("connection_class", None)
        assert pool.connection_class.__name__ == theirs.connection_class.__name__
        assert given.items() <= pool.connection_kwargs.items()


def test_a_url_cannot_change_the_form_of_replies():
    address = Address.parse("redis://host?decode_responses=true&protocol=3&max_connections=1")
    assert address == Address.parse("redis://host")


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"url": "redis://host?socket_timout=1"}, "does not take the option 'socket_timout'"),
        ({"url": "redis://host?db=first"}, "'db'"),
        ({"result_url": "redis://elsewhere/1"}, "^result_url: .* the broker's server"),
        ({"transport_options": {"global_key_prefix": "a"}}, "did you mean global_keyprefix"),
        ({"transport_options": {"priority_steps": [3, 0]}}, "^transport_options: priority_steps"),
        ({"result_transport_options": "[]"}, "^result_transport_options: must be an object"),
    ],
)
def test_a_client_names_a_wrong_argument(given, message):
    with pytest.raises(ValueError, match=message):
        Client(**given)
