//! Opens flows, all at once, and tells what became of each.

use std::{fmt, net::IpAddr, time::Duration};

use anyhow::Result;
use lab::{Flow, Outcome, talk};

use crate::{
    path::{Client, Path},
    world::World,
};

/// At a question a millisecond, a flow is on the fast path well before its end.
pub const QUESTIONS_OF_A_LONG_FLOW: usize = 250;

#[derive(Clone)]
pub struct Probe {
    pub path: Path,
    pub kind: Kind,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Short,
    Long,
    /// Short flows, one after another.
    Repeated,
    /// Datagrams that the backend ignores.
    Unanswered,
}

/// What became of a question.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Fate {
    /// By whom, and the source address there.
    Answered(String, IpAddr),
    Refused,
    Silent,
    /// Routed on with no translation, or with no route.
    Unreachable,
    Broken,
    /// So many datagrams of an unanswered flow reached a backend.
    Arrived(u64),
}

/// The fates of a flow's questions, without repeats, or those of several flows.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Story(pub Vec<Fate>);

impl World {
    /// Each probe goes with its source port.
    pub fn observe(&self, probes: &[(Probe, u16)], patience: Duration) -> Result<Vec<Story>> {
        let (mut order, mut talks) = (Vec::new(), Vec::new());
        for client in Client::ALL {
            let own = (0..probes.len()).filter(|&n| probes[n].0.path.client == client);
            let flows = own.clone().map(|n| probes[n].0.flow(probes[n].1));
            talks.extend(
                self.machine(client)
                    .open_talks(&flows.collect::<Vec<_>>())?,
            );
            order.extend(own);
        }
        let mut stories = vec![Story::default(); probes.len()];
        for (n, outcomes) in order.into_iter().zip(talk(talks, patience)?) {
            stories[n].0.extend(outcomes.into_iter().map(Fate::of));
            stories[n].0.dedup();
        }
        Ok(stories)
    }
}

impl Probe {
    /// With its number of questions.
    fn flow(&self, from_port: u16) -> (Flow, usize) {
        let flow = Flow {
            protocol: self.path.protocol,
            from_port,
            to: self.path.to,
        };
        (
            flow,
            if self.kind == Kind::Long {
                QUESTIONS_OF_A_LONG_FLOW
            } else {
                1
            },
        )
    }
}

impl Fate {
    fn of(outcome: Outcome) -> Self {
        match outcome {
            Outcome::Answered(answer) => Self::Answered(answer.backend, answer.peer.ip()),
            Outcome::Refused => Self::Refused,
            Outcome::TimedOut => Self::Silent,
            Outcome::Unreachable => Self::Unreachable,
            Outcome::Broken | Outcome::WrongSource(_) => Self::Broken,
        }
    }
}

impl Story {
    pub fn is_answered(&self) -> bool {
        matches!(self.0[..], [Fate::Answered(..), ..]) && self.0.iter().all(|it| *it == self.0[0])
    }
}

impl fmt::Display for Probe {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let flows = match self.kind {
            Kind::Short => "a short flow",
            Kind::Long => "a long flow",
            Kind::Repeated => "repeated flows",
            Kind::Unanswered => "an unanswered flow",
        };
        write!(f, "{flows}, {}", self.path)
    }
}

impl fmt::Display for Story {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let describe = |fate: &Fate| match fate {
            Fate::Answered(backend, source) => format!("answered by {backend}, which saw {source}"),
            Fate::Arrived(count) => format!("{count} datagrams arrived"),
            other => format!("{other:?}").to_lowercase(),
        };
        let fates: Vec<_> = self.0.iter().map(describe).collect();
        f.write_str(&fates.join(", then "))
    }
}
