//! The log: on standard error, as text or JSON.

use std::io;

use tracing::Level;
use tracing_subscriber::{
    Layer as _, filter::Targets, layer::SubscriberExt as _, util::SubscriberInitExt as _,
};

use crate::config::{LogFormat, Logging};

/// Installers pass `--v=2` as a matter of course, so debug events start where kube-proxy's do.
const DEBUG_VERBOSITY: u32 = 4;

pub fn start(Logging { format, verbosity }: Logging) {
    let ours = if verbosity >= DEBUG_VERBOSITY {
        Level::DEBUG
    } else {
        Level::INFO
    };
    // What goes wrong in a library comes back as an error, and is logged with its context.
    let targets = Targets::new().with_targets([("sluice", ours), ("datapath", ours)]);
    let lines = tracing_subscriber::fmt::layer()
        .with_writer(io::stderr)
        .with_target(false);
    let lines = match format {
        LogFormat::Text => lines.boxed(),
        LogFormat::Json => lines.json().flatten_event(true).boxed(),
    };
    tracing_subscriber::registry()
        .with(lines)
        .with(targets)
        .init();
}
