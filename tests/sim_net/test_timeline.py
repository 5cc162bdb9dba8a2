from layerswarm.sim_net.scenarios.timeline import NodeState, Outage, backdate_silence, find_outages

FRONT, BACK = NodeState("serving", (0, 3)), NodeState("serving", (3, 6))


def now(node, state):
    return node._replace(state=state)


def test_a_node_that_let_a_survey_time_out_was_silent_from_when_it_was_asked():
    samples = [(0.0, {"a": FRONT, "b": BACK}), (11.0, {"a": FRONT, "b": now(BACK, "killed")})]
    found = {"a": now(FRONT, "unreachable"), "b": now(BACK, "killed")}
    assert backdate_silence(samples, found, 10.0) == [(10.0, {"a": found["a"], "b": BACK}), (11.0, found)]
    assert backdate_silence(samples, samples[1][1], 12.0) == [(12.0, samples[1][1])]


def test_an_outage_names_all_the_layers_that_it_lacked_and_only_the_nodes_that_had_them():
    late = NodeState("away")
    states = [
        (0.0, {"a": FRONT, "b": BACK, "spare": FRONT, "late": late}),
        (2.0, {"a": now(FRONT, "left"), "b": now(BACK, "frozen"), "spare": FRONT, "late": late}),
        (4.0, {"a": now(FRONT, "left"), "b": BACK, "spare": FRONT, "late": late}),
        (6.0, {"a": now(FRONT, "left"), "b": BACK, "spare": now(FRONT, "killed"), "late": late}),
        (7.0, {"a": now(FRONT, "left"), "b": now(BACK, "cut off"), "spare": now(FRONT, "killed"), "late": late}),
    ]
    coverage = [(0.0, 1.0), (2.0, 0.5), (4.0, 1.0), (6.0, 0.5), (7.0, 0.0)]
    assert find_outages(coverage, states, 6, 9.0) == [
        Outage(2.0, 4.0, [(3, 6)], {"b": "frozen"}),
        Outage(6.0, 9.0, [(0, 6)], {"a": "left", "spare": "killed", "b": "cut off"}),
    ]
