use std::{collections::BTreeMap, ops::Range};

use proptest::prelude::*;

use super::*;

/// What goes on during one tick.
#[derive(Clone, Copy)]
struct World {
    is_asked: bool,
    /// After so many ticks.
    answers_flows: Option<u32>,
    answers_probes: bool,
    others_answer: f64,
}

const HEALTHY: World = World {
    is_asked: true,
    answers_flows: Some(0),
    answers_probes: true,
    others_answer: 10.0,
};
const DEAD: World = World {
    answers_flows: None,
    answers_probes: false,
    ..HEALTHY
};
const NODE_BARRED: World = World {
    answers_probes: false,
    ..HEALTHY
};

/// The ticks, of 100 ms, at which the backend is passed over, and those at which probes begin.
fn play(protocol: Protocol, ticks: u32, world: impl Fn(u32) -> World) -> (Vec<u32>, Vec<u32>) {
    let start = Instant::now();
    let (mut case, mut is_out, mut probe_ends) = (Case::new(protocol, start), false, None);
    let (mut out, mut probes) = (Vec::new(), Vec::new());
    let mut answers = BTreeMap::new();
    for tick in 0..ticks {
        let (now, world) = (start + tick * Duration::from_millis(100), world(tick));
        if let Some((_, is_answered)) = probe_ends.take_if(|(end, _)| tick >= *end) {
            case.end_probe(Some(is_answered), now);
        }
        if world.is_asked && !is_out {
            case.ask(now);
            answers.extend(world.answers_flows.map(|delay| (tick + delay, delay > 0)));
        }
        if is_out && !case.may_yet_answer(now) {
            answers.clear();
        }
        if let Some(is_late) = answers.remove(&tick) {
            let client = Address::default();
            case.hear(
                Answer {
                    client,
                    after: now,
                    is_late,
                },
                now,
            );
        }
        if case.is_suspect() {
            case.compare(world.others_answer);
        }
        if case.begin_probe(now, true) {
            probes.push(tick);
            probe_ends = Some((
                tick + if world.answers_probes { 1 } else { 10 },
                world.answers_probes,
            ));
        }
        is_out = case.decide(now, tick).is_some();
        out.extend(is_out.then_some(tick));
    }
    (out, probes)
}

fn dead_during(outage: Range<u32>, otherwise: World) -> impl Fn(u32) -> World {
    move |tick| {
        if outage.contains(&tick) {
            DEAD
        } else {
            otherwise
        }
    }
}

proptest! {
    #![proptest_config(crate::seeded())]

    #[test]
    fn a_dead_backend_is_out_in_two_seconds_and_back_in_ten(
        death in 0..700_u32, length in 45..1500_u32, is_node_barred: bool, is_udp: bool,
    ) {
        let (back, otherwise) = (death + length, if is_node_barred { NODE_BARRED } else { HEALTHY });
        let protocol = if is_udp { Protocol::UDP } else { Protocol::TCP };
        let (out, _) = play(protocol, back + 200, dead_during(death..back, otherwise));
        // A death in the middle of a barred probe takes another.
        let limit = match (is_node_barred, is_udp) { (false, _) => 15, (true, false) => 25, (true, true) => 40 };
        prop_assert!((death..death + limit).contains(&out[0]), "{out:?}");
        prop_assert!(out[out.len() - 1] < back + 100);
        let trials = (out[0]..back).filter(|tick| out.binary_search(tick).is_err());
        prop_assert!(u32::try_from(trials.count())? <= length / 30 + 3);
    }

    #[test]
    fn a_slow_backend_is_never_passed_over(
        delay in 10..=30_u32, slow_from in 0..100_u32, asked_every in 1..200_u32, is_node_barred: bool,
    ) {
        let (out, _) = play(Protocol::UDP, 2000, |tick| World {
            is_asked: tick % asked_every == 0,
            answers_flows: Some(if tick < slow_from { 0 } else { delay }),
            answers_probes: !is_node_barred,
            ..HEALTHY
        });
        prop_assert_eq!(out, [0; 0]);
    }

    #[test]
    fn a_slow_backend_stays_when_a_new_policy_bars_the_probe(
        delay in 10..=30_u32, barred_from in 40..800_u32, asked_every in 1..200_u32,
    ) {
        let (out, _) = play(Protocol::UDP, 3000, |tick| World {
            is_asked: tick % asked_every == 0,
            answers_flows: Some(delay),
            answers_probes: tick < barred_from,
            ..HEALTHY
        });
        prop_assert_eq!(out, [0; 0]);
    }

    #[test]
    fn a_backend_that_comes_back_slow_is_heard(delay in 10..=30_u32, back in 100..400_u32) {
        let slow = World { answers_flows: Some(delay), ..NODE_BARRED };
        let (out, _) = play(Protocol::UDP, 1000, dead_during(10..back, slow));
        prop_assert!(out[out.len() - 1] < back + 100 + delay);
    }

    #[test]
    fn a_backend_that_dies_unused_is_out_in_two_seconds(death in 5..3000_u32, unused in 0..400_u32) {
        let first_flow = death + unused;
        let (out, _) = play(Protocol::UDP, first_flow + 20, |tick| World {
            is_asked: tick >= first_flow,
            others_answer: 0.0,
            ..if tick < death { HEALTHY } else { DEAD }
        });
        prop_assert!(out.first() >= Some(&first_flow));
    }
}

#[test]
fn probes_of_a_dead_backend_come_at_growing_intervals() {
    let (_, probes) = play(Protocol::UDP, 200, dead_during(10..200, HEALTHY));
    let intervals: Vec<_> = probes[1..].windows(2).map(|it| it[1] - it[0]).collect();
    assert_eq!(intervals, [13, 15, 20, 30, 50, 50]);
}

#[test]
fn no_one_kind_of_silence_is_enough() {
    let one_way = World {
        answers_flows: None,
        ..HEALTHY
    };
    let all_barred = World {
        others_answer: 0.0,
        ..DEAD
    };
    for world in [one_way, NODE_BARRED, all_barred] {
        assert_eq!(play(Protocol::UDP, 2000, |_| world).0, [0; 0]);
    }
}

#[test]
fn a_barred_probe_costs_a_one_way_backend_one_verdict_at_most() {
    let one_way = World {
        answers_flows: None,
        others_answer: 0.0,
        ..HEALTHY
    };
    let barred = World {
        others_answer: 0.0,
        ..DEAD
    };
    let (out, _) = play(Protocol::UDP, 3000, |tick| {
        if tick < 100 { one_way } else { barred }
    });
    assert!(
        out.last().is_some_and(|&last| last < 800),
        "{:?}",
        out.last()
    );
}

#[test]
fn a_probe_that_has_been_barred_is_no_longer_believed() {
    let (out, _) = play(Protocol::UDP, 2000, |tick| match tick {
        0..100 => HEALTHY,
        100..700 => NODE_BARRED,
        _ => World {
            others_answer: 0.0,
            ..DEAD
        },
    });
    assert_eq!(out, [0; 0]);
}

#[test]
fn among_many_clients_each_stranger_is_a_witness_once() {
    let client = |host: u8| Address::from(std::net::IpAddr::from([10, 0, 0, host]));
    let witnesses = |answered: Range<u8>, of_others: &[u8]| {
        let now = Instant::now();
        let mut case = Case::new(Protocol::TCP, now);
        for client in answered.map(client) {
            case.hear(
                Answer {
                    client,
                    after: now,
                    is_late: false,
                },
                now,
            );
        }
        of_others
            .iter()
            .filter(|&&host| case.admits_witness(&client(host)))
            .count()
    };
    assert_eq!(witnesses(0..100, &[200, 201, 202]), 3);
    assert_eq!(witnesses(0..100, &[200, 200, 200]), 1);
    assert_eq!(witnesses(0..2, &[1, 1, 200]), 2);
}
