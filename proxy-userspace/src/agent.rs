//! `sluice run`: starts the agent's parts, and ends when one of them does.
//!
//! Ending changes nothing on the node. The programs go on serving what the maps hold.

mod flows;
mod local;
mod source;
mod sync;

use std::{collections::BTreeSet, fs, sync::Arc, thread};

use anyhow::{Context as _, Result, anyhow};
use prometheus_client::registry::Registry;
use tokio::{
    runtime,
    signal::unix::{SignalKind, signal},
    sync::{oneshot, watch},
    task::JoinSet,
};
use tracing::{info, warn};

use crate::{
    config::{self, Config, Flags, Note},
    devices::{Devices, repairs::Repairs},
    health::{
        self, Health,
        node_ports::{self, Checks},
    },
    http::Port,
    kernel::{
        pins::{self, Lock},
        programs::{self, Programs},
    },
    logging,
    metrics::{self, Answers, sync::SyncMetrics},
    on_link,
    tuning::{self, obstacles::Lookout},
};

type Parts = JoinSet<Result<()>>;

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
        if let Err(error) = pins::mount_if_missing().and_then(|()| pins::prepare()) {
            warn!("{error:#}");
        }
        tuning::conntrack(&config.conntrack, config.fast_path);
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
    let mut parts = Parts::new();
    let mut registry = Registry::default();
    let metrics = SyncMetrics::register(&mut registry);

    // The lists arrive while the programs load.
    let (changes, events) =
        source::start(config.source, &mut config.rules, &mut registry, &mut parts).await?;
    if let Some(path) = config.file {
        parts.spawn(config::file::stays_unchanged(path));
    }

    programs::check_capabilities()?;
    // Never given back, since the other threads write until the process ends.
    let lock = &*Box::leak(Box::new(Lock::acquire()?));
    let health_port = Port::open(
        "healthzBindAddress",
        config.health_address,
        config.must_bind,
    )?;
    let metrics_port = Port::open(
        "metricsBindAddress",
        config.metrics_address,
        config.must_bind,
    )?;
    let (health, health_out) = watch::channel(Health::new(config.sync_period));
    let [healthz, livez] = ["healthz", "livez"].map(|name| Answers::register(&mut registry, name));
    parts.spawn(health_port.serve(health::routes(&health_out, healthz, livez)));
    let (checks, checks_out) = watch::channel(Checks::new());
    parts.spawn(node_ports::serve(checks_out, health_out, events.clone()));

    tuning::own_process(config.oom_score_adj);
    let timeouts = tuning::conntrack(&config.conntrack, config.fast_path);
    let mut lookout = Lookout::new(config.fast_path)?;
    let (mut programs, maps) =
        tokio::task::spawn_blocking(move || Programs::load(lock, config.max_flows)).await??;
    let maps = Arc::new(maps);
    let obstacles = lookout.look()?;
    maps.change_settings(|settings| {
        settings.obstacles = obstacles;
        settings.fast_path = config.fast_path;
        settings.timeouts = timeouts;
        settings.source_ports = config.source_ports;
        settings.masquerade_mark = config.masquerade_mark;
    })?;
    parts.spawn(lookout.follow(maps.clone()));
    let repairs = Repairs::register(&mut registry);
    parts.spawn(programs.debug_events()?);
    let flows = flows::Keeper::before_attaching(maps.clone(), &mut registry)?;
    let routes = metrics::routes(registry, maps.clone(), config.mode, &config.effective);
    parts.spawn(metrics_port.serve(routes));

    let (addresses_in, addresses) = watch::channel(BTreeSet::new());
    let (subnets_in, subnets) = watch::channel(Vec::new());
    let (covered, is_covered) = oneshot::channel();
    let devices = Devices::adopt(config.devices, programs, maps.clone(), repairs.clone())?;
    parts.spawn(on_thread("devices", || {
        devices.follow(addresses_in, subnets_in, covered)
    })?);

    // Services wait for every device, or a flow could be translated one way only.
    if is_covered.await.is_ok() {
        let (synced_in, synced) = watch::channel(());
        flows.start(addresses.clone(), synced, &mut parts)?;
        let on_link = on_link::follow(maps.clone(), addresses.clone(), subnets, repairs);
        parts.spawn(on_thread("on-link", || on_link)?);
        let inputs = sync::Inputs {
            rules: config.rules,
            node_ip: config.node_ip,
            period: config.sync_period,
            changes,
            addresses,
        };
        let audience = sync::Audience {
            health,
            checks,
            metrics,
            events,
            synced: synced_in,
        };
        parts.spawn(on_thread("sync", || sync::run(inputs, maps, audience))?);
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
