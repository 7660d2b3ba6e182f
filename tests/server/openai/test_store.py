"""Stored responses."""

import json

import openai
import pytest
from openai.types.responses import ResponseItemList

from tests.chat.fakes import user
from tests.chat.scripted import thought
from tests.server.harness import MODEL, call, scripted_server

from .wire import RESPONSES, refusal, streamed, whole


def is_stored(server, response):
    return call(server.app, method="GET", path=f"{RESPONSES}/{response['id']}")[0] == 200


def test_a_response_can_be_read_until_it_is_deleted(server, client):
    response = streamed(server, RESPONSES)[-1]["response"]
    assert client.responses.with_raw_response.retrieve(response["id"]).http_response.json() == response
    client.responses.delete(response["id"])
    for operation in (client.responses.retrieve, client.responses.delete, client.responses.input_items.list):
        with pytest.raises(openai.NotFoundError) as caught:
            operation(response["id"])
        assert caught.value.code == "response_not_found"


def test_store_false_keeps_nothing(server):
    response = whole(server, RESPONSES, store=False)
    error = refusal(server, RESPONSES, 404, previous_response_id=response["id"], stream=True)
    assert (response["store"], error["param"], error["code"]) == (False, "previous_response_id", "response_not_found")


def test_a_chain_is_the_conversation_sent_whole_without_earlier_instructions(server):
    first = whole(server, RESPONSES, input="One", instructions="Be brief.")
    second = whole(server, RESPONSES, input="Two", previous_response_id=first["id"])
    whole(server, RESPONSES, input="A branch", previous_response_id=second["id"])
    third = whole(server, RESPONSES, input="Three", previous_response_id=second["id"])
    whole(server, RESPONSES, input=[user("One"), *first["output"], user("Two"), *second["output"], user("Three")])
    assert server.core.prompts[3] == server.core.prompts[4]
    assert third["previous_response_id"] == second["id"]


def test_preserve_thinking_is_inherited(server):
    first = whole(server, RESPONSES, preserve_thinking=False)
    whole(server, RESPONSES, previous_response_id=first["id"])
    whole(server, RESPONSES, previous_response_id=first["id"], preserve_thinking=True)
    assert ["Hm." in prompt for prompt in server.core.prompts[1:]] == [False, True]


def test_a_reference_stands_for_a_stored_item(server, client):
    first = whole(server, RESPONSES)
    references = [{"type": "item_reference", "id": first["output"][0]["id"]}, {"id": first["output"][1]["id"]}]
    for items in (references, first["output"]):
        whole(server, RESPONSES, input=[user("Hi"), *items, user("Bye")])
    assert server.core.prompts[1] == server.core.prompts[2]
    client.responses.delete(first["id"])
    error = refusal(server, RESPONSES, 404, input=[user("Hi"), *references])
    assert (error["param"], error["code"]) == ("input[1].id", "item_not_found")


def test_the_least_recently_used_goes_and_its_chain_lives_on():
    with scripted_server(thought() + "Hi", context={"store_max_records": 2}) as server:
        first = whole(server, RESPONSES, input="The first words")
        other = whole(server, RESPONSES)
        second = whole(server, RESPONSES, previous_response_id=first["id"])
        assert [is_stored(server, response) for response in (other, first, second)] == [False, True, True]
        third = whole(server, RESPONSES, previous_response_id=second["id"])
        assert "evicted" in refusal(server, RESPONSES, 404, previous_response_id=first["id"])["message"]
        whole(server, RESPONSES, previous_response_id=third["id"])
        assert "The first words" in server.core.prompts[-1]


def test_the_bytes_are_bounded_and_a_deletion_frees_them():
    def padded(size):
        return whole(server, RESPONSES, input=[user("Hi") | {"padding": "x" * size}])

    with scripted_server(thought() + "Hi", context={"store_max_size": 100_000}) as server:
        responses = [padded(size) for size in (40_000, 40_000, 40_000, 100_000)]
        assert [is_stored(server, response) for response in responses] == [False, True, True, False]
        assert [response["store"] for response in responses] == [True, True, True, False]
        call(server.app, method="DELETE", path=f"{RESPONSES}/{responses[2]['id']}")
        assert is_stored(server, padded(40_000))
        assert is_stored(server, responses[1])


def test_input_items_come_in_pages(server, client):
    texts = [str(number) for number in range(25)]
    identity = whole(server, RESPONSES, input=[user(text) | {"id": "the same"} for text in texts])["id"]
    listing = client.responses.input_items.list
    page = listing(identity)
    assert ([item.content[0].text for item in page.data], page.has_more) == (texts[:4:-1], True)
    assert [item.content[0].text for item in listing(identity, order="asc", limit=5)] == texts
    assert [item.content[0].text for item in listing(identity, limit=7)] == texts[::-1]
    for name, value in [("limit", 0), ("limit", 101), ("order", "up"), ("after", "nothing")]:
        with pytest.raises(openai.BadRequestError) as caught:
            listing(identity, **{name: value})
        assert caught.value.param == name


def test_input_items_are_listed_in_full_with_those_of_the_chain(server, client):
    first = whole(server, RESPONSES)
    items = [
        {"role": "assistant", "content": "Wait."},
        {"type": "function_call", "call_id": "1", "name": "read", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "1", "output": "A"},
    ]
    second = whole(server, RESPONSES, previous_response_id=first["id"], input=items)
    page = client.responses.input_items.with_raw_response.list(second["id"], order="asc").http_response.json()
    ResponseItemList.model_validate_json(json.dumps(page), strict=True)
    assert page["data"][1:3] == first["output"]
    assert [item["type"] for item in page["data"][3:]] == ["message", "function_call", "function_call_output"]


def test_what_is_not_offered_is_an_error(server, client):
    identity = whole(server, RESPONSES)["id"]
    with pytest.raises(openai.BadRequestError, match="background"):
        client.responses.cancel(identity)
    with pytest.raises(openai.BadRequestError, match="stream"):
        client.responses.retrieve(identity, stream=True)
    with pytest.raises(openai.NotFoundError, match="compact"):
        client.responses.compact(model=MODEL, input="Hi")
