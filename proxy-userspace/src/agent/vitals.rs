//! What the agent that has the lock leaves among the pins for the CLI: its version, its command
//! line, when it last synced, whether a watch is failing, and its last error.

use std::{
    env,
    fmt::{self, Write as _},
    path::PathBuf,
    sync::{Mutex, MutexGuard, PoisonError},
    time::Duration,
};

use anyhow::Result;
use serde::{Deserialize, Serialize};
use tracing::{Event, Level, Subscriber, field::Field, warn};
use tracing_subscriber::{Layer, layer::Context};

use crate::{bpf::records::Records, config};

const KIND: &str = "agent";
const VERSION: &str = "version";
const COMMAND: &str = "command";
const SYNCED: &str = "synced";
const UNWATCHED: &str = "unwatched";
const ERROR: &str = "error";
/// In bytes. A record holds 4,095.
const LONGEST_ERROR: usize = 1024;

#[derive(Serialize, Deserialize)]
pub struct CommandLine {
    /// Where its relative paths start.
    pub folder: PathBuf,
    /// Those after `run`.
    pub flags: Vec<String>,
}

pub struct Vitals {
    pub version: Option<String>,
    pub command: Option<CommandLine>,
    pub since_sync: Option<Duration>,
    pub is_watch_failing: bool,
    /// With its age.
    pub error: Option<(String, Duration)>,
}

impl Vitals {
    /// Those of the running agent, or else of the last one.
    pub fn read() -> Self {
        let records = Records::of(KIND);
        let command = records.get(COMMAND);
        Self {
            version: records.get(VERSION),
            command: command.and_then(|text| serde_json::from_str(&text).ok()),
            since_sync: records.age(SYNCED),
            is_watch_failing: records.get(UNWATCHED).is_some(),
            error: records.get(ERROR).zip(records.age(ERROR)),
        }
    }
}

struct State {
    has_lock: bool,
    /// An error that came while the agent was still loading, or waiting for the lock.
    unrecorded: Option<String>,
}

/// The log is global too, and errors come from there.
fn state() -> MutexGuard<'static, State> {
    static STATE: Mutex<State> = Mutex::new(State {
        has_lock: false,
        unrecorded: None,
    });
    STATE.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Replaces the last agent's records. Call it with the lock.
pub fn begin() {
    let begun = {
        let (mut state, records) = (state(), Records::of(KIND));
        state.has_lock = true;
        let error = match state.unrecorded.take() {
            Some(text) => records.put(ERROR, &text),
            None => records.remove(ERROR),
        };
        let removed = records.remove(SYNCED).and(records.remove(UNWATCHED));
        error.and(removed).and(introduce(&records))
    };
    if let Err(error) = begun {
        warn!("{error:#}");
    }
}

fn introduce(records: &Records) -> Result<()> {
    records.put(VERSION, env!("CARGO_PKG_VERSION"))?;
    records.remove(COMMAND)?;
    let flags = config::with_subcommand(env::args_os()).into_iter().skip(2);
    let command = CommandLine {
        folder: env::current_dir()?,
        flags: flags.map(|it| it.to_string_lossy().into_owned()).collect(),
    };
    records.put(COMMAND, &serde_json::to_string(&command)?)
}

/// Call it before the lock is given up.
pub fn end() {
    state().has_lock = false;
}

pub fn note_sync() {
    let records = Records::of(KIND);
    // The records serve only the CLI, so no sync fails for their sake.
    let _ = (records.renew(SYNCED)).or_else(|_| {
        // Somebody may have removed the pins.
        if records.get(VERSION).is_none() {
            introduce(&records)?;
        }
        records.put(SYNCED, SYNCED)
    });
}

pub fn note_watching(is_watching: bool) {
    let (state, records) = (state(), Records::of(KIND));
    if state.has_lock {
        let _ = if is_watching {
            records.remove(UNWATCHED)
        } else {
            records.put(UNWATCHED, UNWATCHED)
        };
    }
}

pub fn note_error(mut text: String) {
    text.truncate(text.floor_char_boundary(LONGEST_ERROR));
    let (mut state, text) = (state(), text.replace('\0', " "));
    if state.has_lock {
        // To log this failure would lead back here.
        let _ = Records::of(KIND).put(ERROR, &text);
    } else {
        state.unrecorded = Some(text);
    }
}

/// Notes the errors in the log.
pub struct Errors;

impl<S: Subscriber> Layer<S> for Errors {
    fn on_event(&self, event: &Event<'_>, _: Context<'_, S>) {
        let about = event.metadata();
        // A failed list or watch is tried again, so the log has it as a warning.
        let mildest = if about.target().starts_with("sluice::k8s::source::api") {
            Level::WARN
        } else {
            Level::ERROR
        };
        if *about.level() <= mildest {
            let mut text = String::new();
            event.record(&mut |field: &Field, value: &dyn fmt::Debug| {
                if field.name() == "message" {
                    let _ = write!(text, "{value:?}");
                }
            });
            note_error(text);
        }
    }
}
