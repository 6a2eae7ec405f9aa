//! Follows the flows that the table has sampled, until each is answered or given up.
//!
//! It asks conntrack, so that no rule need look at any reply.

use std::{
    collections::HashSet,
    time::{Duration, Instant},
};

use anyhow::Result;
use proxy_common::{
    flow::Role,
    net::{L4Addr, Protocol, Tuple},
};

use super::case::{Answer, SLOWEST};
use crate::{bpf::maps::Maps, linux::conntrack::Conntrack};

/// An answer is late if it has not come by then.
const LATE: Duration = Duration::from_millis(400);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum State<T> {
    Waiting,
    Answered(T),
    /// Its answer would not come by this node.
    Hidden,
}

pub struct Finding {
    pub original: Tuple,
    pub backend: L4Addr,
    pub state: State<Answer>,
}

struct Sample {
    original: Tuple,
    found_at: Instant,
    /// When it was last known to have no answer.
    waiting_at: Instant,
}

#[derive(Default)]
pub struct Samples {
    /// What the table had at the last reading, and when that was.
    listed: HashSet<Tuple>,
    listed_at: Option<Instant>,
    waiting: Vec<Sample>,
}

impl Samples {
    /// Takes the table's samples. It looks at each at once, and then whenever its age has doubled.
    pub fn follow(
        &mut self,
        listed: HashSet<Tuple>,
        now: Instant,
        mut look: impl FnMut(&Tuple) -> Option<(L4Addr, State<()>)>,
    ) -> Vec<Finding> {
        let waiting_at = self.listed_at.replace(now).unwrap_or(now);
        let new = listed.difference(&self.listed).map(|&original| Sample {
            original,
            found_at: now,
            waiting_at,
        });
        self.waiting.extend(new);
        self.listed = listed;
        let mut findings = Vec::new();
        self.waiting.retain_mut(|it| {
            let (age, waited) = (now - it.found_at, it.waiting_at - it.found_at);
            if age < SLOWEST.min(2 * waited) {
                return true;
            }
            let Some((backend, state)) = look(&it.original) else {
                // The table has a sample a moment before conntrack has its flow.
                return age.is_zero();
            };
            let state = match state {
                State::Waiting => State::Waiting,
                State::Hidden => State::Hidden,
                State::Answered(()) => State::Answered(Answer {
                    client: it.original.source,
                    after: it.waiting_at,
                    is_late: waited >= LATE,
                }),
            };
            findings.push(Finding {
                original: it.original,
                backend,
                state,
            });
            it.waiting_at = now;
            state == State::Waiting && age < SLOWEST
        });
        findings
    }
}

/// A flow's backend, and whether that has answered.
pub fn look(
    maps: &Maps,
    conntrack: &mut Conntrack,
    original: &Tuple,
) -> Result<Option<(L4Addr, State<()>)>> {
    let state = |is_answered| {
        if is_answered {
            State::Answered(())
        } else {
            State::Waiting
        }
    };
    if let Some(flow) = (maps.flows.find(original)?).filter(|it| it.role == Role::RELAYED) {
        // The backend's node tells of a handshake, but not of one query's answer.
        let state = match original.protocol {
            Protocol::TCP => state(!flow.reply.sent.is_empty()),
            _ => State::Hidden,
        };
        return Ok(Some((flow.backend(original), state)));
    }
    let entry = conntrack.find(original)?;
    Ok(entry.map(|it| (it.reply.from(), state(it.is_answered))))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn any_answer_in_time_is_found_once_and_with_few_looks(answered_at in 0..60_u32) {
            let (start, tick) = (Instant::now(), Duration::from_millis(100));
            let (mut samples, mut findings) = (Samples::default(), Vec::new());
            for ticks in 0..60 {
                let listed = (ticks < 10).then(Tuple::default).into_iter().collect();
                let state = if ticks < answered_at { State::Waiting } else { State::Answered(()) };
                let look = |it: &Tuple| Some((it.to(), state));
                findings.extend(samples.follow(listed, start + ticks * tick, look));
            }
            prop_assert!(findings.len() <= 8);
            let answers: Vec<_> = findings.iter().filter_map(|it| match it.state {
                State::Answered(answer) => Some(answer),
                _ => None,
            }).collect();
            prop_assert_eq!(answers.len(), usize::from(answered_at * tick <= SLOWEST));
            for answer in answers {
                prop_assert!(answer.after <= start + answered_at * tick);
                prop_assert_eq!(answer.is_late, answered_at * tick > LATE);
            }
        }
    }
}
