//! The Services that are not programmed in full, and when each gets its next try.

use std::{
    collections::BTreeMap,
    mem,
    time::{Duration, Instant},
};

use super::room::Amounts;
use crate::model::Name;

const FIRST_PAUSE: Duration = Duration::from_secs(1);
const LONGEST_PAUSE: Duration = Duration::from_mins(1);

/// What a Service waits for.
pub enum Wait {
    /// Room for so much more, or a change of its own.
    Room(Amounts),
    /// A pause that doubles with each failure, a change of its own, or another's deletion.
    PauseOrChange,
    /// Such a pause alone, because each try is costly.
    Pause,
}

struct Setback {
    cause: String,
    wait: Wait,
    pause: Duration,
    pause_ends: Instant,
    /// A huge Service that keeps changing must not have all the agent's time.
    rest_ends: Instant,
    has_changed: bool,
}

impl Setback {
    fn due(&self, taken: &Amounts) -> Option<Instant> {
        match self.wait {
            Wait::Room(_) | Wait::PauseOrChange if self.has_changed => Some(self.rest_ends),
            Wait::Room(growth) => growth.shortage(taken).is_none().then_some(self.rest_ends),
            Wait::PauseOrChange | Wait::Pause => Some(self.pause_ends.max(self.rest_ends)),
        }
    }
}

/// What has become of the setbacks since the last review.
#[derive(Debug, Default)]
pub struct Review {
    /// Each cause is given once, when it arises.
    pub arisen: Vec<(Name, String)>,
    pub ended: Vec<Name>,
    /// How many Services are not programmed in full.
    pub count: usize,
    pub next_try: Option<Instant>,
}

#[derive(Default)]
pub struct Setbacks {
    current: BTreeMap<Name, Setback>,
    /// Those that have had a try since the last review, as they were before.
    tried: BTreeMap<Name, Setback>,
    arisen: Vec<(Name, String)>,
}

impl Setbacks {
    pub fn names(&self) -> impl Iterator<Item = &Name> {
        self.current.keys()
    }

    pub fn has(&self, name: &Name) -> bool {
        self.current.contains_key(name)
    }

    pub fn note_change(&mut self, name: &Name) {
        if let Some(setback) = self.current.get_mut(name) {
            setback.has_changed = true;
        }
    }

    /// Another Service has gone, so a map that was full may have room.
    pub fn note_deletion(&mut self) {
        for setback in self.current.values_mut() {
            setback.has_changed |= matches!(setback.wait, Wait::PauseOrChange);
        }
    }

    pub fn must_wait(&self, name: &Name, taken: &Amounts, now: Instant) -> bool {
        let setback = self.current.get(name);
        setback.is_some_and(|it| it.due(taken).is_none_or(|due| now < due))
    }

    /// Returns whether the Service had a setback. That is over unless it is [added](Self::add) again.
    pub fn begin_try(&mut self, name: &Name) -> bool {
        let setback = self.current.remove_entry(name);
        let had_one = setback.is_some();
        self.tried.extend(setback);
        had_one
    }

    pub fn add(&mut self, name: &Name, cause: String, wait: Wait, rest: Duration, now: Instant) {
        let last = self.tried.get(name).or_else(|| self.current.get(name));
        let pause = last.map_or(FIRST_PAUSE, |last| LONGEST_PAUSE.min(last.pause * 2));
        if last.is_none_or(|last| last.cause != cause) {
            self.arisen.push((name.clone(), cause.clone()));
        }
        let setback = Setback {
            cause,
            wait,
            pause,
            pause_ends: now + pause,
            rest_ends: now + rest.min(LONGEST_PAUSE),
            has_changed: false,
        };
        self.current.insert(name.clone(), setback);
    }

    pub fn review(&mut self, taken: &Amounts) -> Review {
        let tried = mem::take(&mut self.tried).into_keys();
        Review {
            arisen: mem::take(&mut self.arisen),
            ended: tried.filter(|it| !self.current.contains_key(it)).collect(),
            count: self.current.len(),
            next_try: self.current.values().filter_map(|it| it.due(taken)).min(),
        }
    }
}
