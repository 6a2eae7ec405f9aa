//! `sluice run`: starts the agent's parts, and ends when one of them does.
//!
//! Ending changes nothing on the node. The programs go on serving what the maps hold.

mod sync;

use std::{fs, sync::Arc, thread};

use anyhow::{Context as _, Result, anyhow};
use tokio::{
    runtime,
    signal::unix::{SignalKind, signal},
    sync::{mpsc, oneshot, watch},
    task::JoinSet,
};
use tracing::{info, warn};

use crate::{
    config::{self, Config, Flags, Note, Source},
    devices::Devices,
    health::{self, Health},
    kernel::{
        pins::Lock,
        programs::{self, Programs},
    },
    logging,
    source::{api, manifests},
    sweeper, tuning,
};

/// A source that is this far ahead of the reconciler waits for it.
const CHANGES_IN_FLIGHT: usize = 1024;

pub fn run(flags: &Flags) -> Result<()> {
    let config = Config::load(flags)?;
    logging::start(config.logging);
    for note in &config.notes {
        match note {
            Note::Remark(text) => info!("{text}"),
            Note::Warning(text) => warn!("{text}"),
        }
    }
    if let Some(path) = &flags.write_config_to {
        return fs::write(path, serde_saphyr::to_string(&config.effective)?)
            .with_context(|| format!("--write-config-to {}", path.display()));
    }
    if flags.init_only {
        tuning::conntrack(&config.conntrack);
        return Ok(());
    }
    let runtime = runtime::Builder::new_current_thread()
        .enable_all()
        .build()?;
    let outcome = runtime.block_on(serve(config));
    runtime.shutdown_background();
    outcome
}

async fn serve(mut config: Config) -> Result<()> {
    let mut terminate = signal(SignalKind::terminate())?;
    let mut interrupt = signal(SignalKind::interrupt())?;
    let mut parts = JoinSet::new();

    // The lists arrive while the programs load.
    let (changes, changes_in) = mpsc::channel(CHANGES_IN_FLIGHT);
    let node = config.rules.node_name.clone();
    match config.source {
        Source::Manifests(folder) => parts.spawn(manifests::watch(folder, node, changes)),
        Source::Api { kubeconfig, master } => {
            let server = api::configure(kubeconfig.as_deref(), master).await?;
            config.rules.api_servers = api::server_addresses(&server).await;
            parts.spawn(api::watch(server.try_into()?, node, changes))
        }
    };

    programs::check_capabilities()?;
    // Never given back, since the other threads write until the process ends.
    let lock = &*Box::leak(Box::new(Lock::acquire()?));
    tuning::own_oom_score(config.oom_score_adj);
    let timeouts = tuning::conntrack(&config.conntrack);
    if let Some(path) = config.file {
        parts.spawn(config::file::stays_unchanged(path));
    }
    let (health, health_out) = watch::channel(Health::default());
    parts.spawn(health::serve(config.health_address, health_out));

    let (mut programs, maps) =
        tokio::task::spawn_blocking(move || Programs::load(lock, config.max_flows)).await??;
    let maps = Arc::new(maps);
    maps.change_settings(|settings| {
        settings.fast_path = config.fast_path;
        settings.timeouts = timeouts;
    })?;
    parts.spawn(programs.debug_events()?);

    let (addresses_in, addresses) = watch::channel(Default::default());
    let (covered, is_covered) = oneshot::channel();
    let devices = Devices::adopt(config.devices, programs, maps.clone())?;
    parts.spawn(on_thread("devices", || {
        devices.follow(addresses_in, covered)
    })?);

    // Services wait for every device, or a flow could be translated one way only.
    if is_covered.await.is_ok() {
        let (sweeper_maps, sweeper_addresses) = (maps.clone(), addresses.clone());
        parts.spawn(on_thread("sweeper", || {
            sweeper::run(sweeper_maps, sweeper_addresses)
        })?);
        parts.spawn(on_thread("sync", move || {
            sync::run(
                config.rules,
                config.node_ip,
                changes_in,
                addresses,
                maps,
                health,
            )
        })?);
    }

    tokio::select! {
        Some(ended) = parts.join_next() => return ended?,
        _ = terminate.recv() => {}
        _ = interrupt.recv() => {}
    }
    info!("stopping; the programs go on serving");
    Ok(())
}

/// Runs a part that blocks in the kernel on a thread of its own. The future gives its outcome.
fn on_thread<F: Future<Output = Result<()>>>(
    name: &'static str,
    part: impl FnOnce() -> F + Send + 'static,
) -> Result<impl Future<Output = Result<()>>> {
    let runtime = runtime::Builder::new_current_thread()
        .enable_all()
        .build()?;
    let (outcome, ended) = oneshot::channel();
    thread::Builder::new()
        .name(name.to_owned())
        .spawn(move || outcome.send(runtime.block_on(part())))?;
    Ok(async move {
        ended
            .await
            .unwrap_or_else(|_| Err(anyhow!("it panicked")))
            .context(name)
    })
}
