//! Wires the agent's parts together: first those that only read, then those that need the lock.

use std::{collections::BTreeSet, future::pending, net::IpAddr, sync::Arc};

use anyhow::Result;
use prometheus_client::registry::Registry;
use proxy_common::{
    node::{FastPath, FastPathBlockers},
    observe::Lease,
    time::Timeouts,
};
use tokio::{
    sync::{mpsc, oneshot, watch},
    task::spawn_blocking,
};
use tracing::{info, warn};

use super::{
    Parts, heap,
    kernel_path::{self, KernelPath},
    on_thread, source, sync,
    upgrade::Upgrade,
};
use crate::{
    agent::{
        health,
        health::{Health, node_ports, node_ports::Checks},
        http::Port,
        metrics,
        metrics::{Answers, sync::SyncMetrics},
    },
    bpf::{
        maps::Maps,
        migration::Migration,
        pins::Lock,
        programs::{Loaded, Runner},
    },
    config,
    config::Config,
    failover::Failover,
    fast_path,
    k8s::events::Events,
    node::{
        devices::{Devices, repairs::Repairs},
        tuning,
        tuning::ipsec::IpsecWatcher,
    },
    sweeper::{
        self, expiry,
        stale::{News, Sweeper},
    },
    takeover::{Takeover, kube_proxy},
};

/// An agent that could take the node over, and has changed nothing on it.
pub struct Candidate {
    config: Config,
    parts: Parts,
    registry: Registry,
    feed: source::Feed,
    events: Events,
    health_port: Port,
    metrics_port: Port,
    loaded: Loaded,
}

pub struct Agent {
    /// All that may change the node.
    pub writers: Parts,
    /// These go on answering with what the writers said last.
    pub ports: Parts,
    pub health: watch::Receiver<Health>,
}

impl Candidate {
    pub async fn prepare(mut config: Config) -> Result<Self> {
        let open = |setting, address| Port::open(setting, address, config.must_bind);
        let health_port = open("healthzBindAddress", config.health_address)?;
        let metrics_port = open("metricsBindAddress", config.metrics_address)?;

        // The lists arrive while the programs load.
        let max_flows = config.max_flows;
        let loading = spawn_blocking(move || Loaded::new(max_flows).inspect(|_| heap::trim()));
        let (mut parts, mut registry) = (Parts::new(), Registry::default());
        let source = config.source.clone();
        let (feed, events) =
            source::start(source, &mut config.rules, &mut registry, &mut parts).await?;
        if let Some(path) = config.file.take() {
            parts.spawn(config::file::stays_unchanged(path));
        }
        Ok(Self {
            loaded: loading.await??,
            config,
            parts,
            registry,
            feed,
            events,
            health_port,
            metrics_port,
        })
    }

    /// An agent that cannot list the objects must not displace one that can.
    pub fn has_heard_from_source(&mut self) -> Result<bool> {
        self.parts.try_join_next().transpose()?.transpose()?;
        Ok(self.feed.lists.are_complete())
    }

    /// While it `is_relief` for another agent, that one answers on the ports until the first sync.
    pub async fn start(self, lock: &Lock, is_relief: bool) -> Result<Agent> {
        let Self {
            config,
            parts: mut writers,
            mut registry,
            events,
            ..
        } = self;
        let timeouts = tuning::conntrack(&config.conntrack);
        let mut ipsec = IpsecWatcher::new()?;
        let (mut programs, maps) = self.loaded.install(lock)?;
        let maps = Arc::new(maps);
        write_settings(&maps, &config, ipsec.look()?, timeouts)?;
        writers.spawn(ipsec.follow(maps.clone()));
        writers.spawn(programs.debug_events()?);
        let migration = spawn_blocking(Migration::resume).await??;
        let options = kernel_path::Options::of(&config);
        let keepers = Keepers {
            sweeper: Sweeper::new(maps.clone(), sweeper::Metrics::register(&mut registry))?,
            failover: Failover::new(maps.clone(), &mut registry),
            takeover: (!config.is_stand_in).then(|| Takeover::new(maps.clone(), &mut registry)),
            maps: maps.clone(),
            runner: programs.runner()?,
            level: config.fast_path,
            is_upgrade: matches!(migration, Some(Migration::FromLayout2(_))),
        };

        let metrics = SyncMetrics::register(&mut registry);
        let repairs = Repairs::register(&mut registry);
        metrics::services::start(config.service_metrics, &maps, &mut registry, &mut writers)?;
        let [healthz, livez] =
            ["healthz", "livez"].map(|name| Answers::register(&mut registry, name));
        let (health_in, health) = watch::channel(Health::new(config.sync_period));
        let (checks_in, checks) = watch::channel(Checks::new());
        let mut ports = Parts::new();
        ports.spawn(node_ports::serve(checks, health.clone(), events.clone()));
        let mut served = vec![(self.health_port, health::routes(&health, healthz, livez))];
        // A stand-in may have only that port to know kube-proxy by.
        if !config.is_stand_in {
            let routes = metrics::routes(registry, maps.clone(), config.mode, &config.effective);
            served.push((self.metrics_port, routes));
        }
        for (port, routes) in served {
            let health = health.clone();
            ports.spawn(async move {
                if is_relief {
                    synced(health).await;
                }
                port.serve(routes).await
            });
        }
        if config.is_stand_in {
            ports = until_kube_proxy_starts(ports);
        }
        writers.spawn(after_sync(health.clone(), programs.explainer())?);

        let (addresses_in, addresses) = watch::channel(BTreeSet::new());
        let (programmed_in, is_programmed) = watch::channel(false);
        let (covered_in, covered) = oneshot::channel();
        let upgrade = Upgrade {
            migration,
            maps: maps.clone(),
            conntrack: config.conntrack,
            is_first_start: !programs.are_verified(),
        };
        upgrade.before_syncing(config.masquerade_mark)?;
        let devices = Devices::adopt(config.devices, programs, maps.clone(), repairs.clone())?;
        writers.spawn(on_thread("devices", || {
            devices.follow(
                addresses_in,
                upgrade.before_switching(is_programmed),
                |upgrade| upgrade.after_switching().map(|()| _ = covered_in.send(())),
            )
        })?);

        let kernel_path = keepers.start(options, repairs, &addresses, &health, &mut writers)?;
        let inputs = sync::Inputs {
            rules: config.rules,
            node_ip: config.node_ip,
            period: config.sync_period,
            changes: self.feed,
            addresses,
            covered,
        };
        let audience = sync::Audience {
            health: health_in,
            checks: checks_in,
            metrics,
            events,
            is_programmed: programmed_in,
        };
        writers.spawn(on_thread("sync", || {
            sync::run(inputs, maps, kernel_path, audience)
        })?);
        Ok(Agent {
            writers,
            ports,
            health,
        })
    }
}

/// kube-proxy tries a health-check port only when it syncs, so it must find them free.
fn until_kube_proxy_starts(mut ports: Parts) -> Parts {
    Parts::from_iter([async move {
        kube_proxy::started().await?;
        ports.shutdown().await;
        info!("kube-proxy has started, so the health ports are left to it");
        pending().await
    }])
}

fn write_settings(
    maps: &Maps,
    config: &Config,
    obstacles: FastPathBlockers,
    timeouts: Timeouts,
) -> Result<()> {
    maps.change_settings(|settings| {
        // Another level may not have noted every tuple that this one could take.
        if settings.fast_path != config.fast_path {
            settings.lease = Lease::default();
        }
        settings.obstacles = obstacles;
        settings.fast_path = config.fast_path;
        settings.timeouts = timeouts;
        settings.source_ports = config.source_ports;
        settings.is_frozen = 0;
    })
}

/// The parts that look after conntrack, and after other programs' rules.
struct Keepers {
    runner: Runner,
    maps: Arc<Maps>,
    level: FastPath,
    is_upgrade: bool,
    sweeper: Sweeper,
    failover: Failover,
    takeover: Option<Takeover>,
}

impl Keepers {
    /// Returns what the sync tells them by.
    fn start(
        self,
        options: kernel_path::Options,
        repairs: Repairs,
        addresses: &watch::Receiver<BTreeSet<IpAddr>>,
        health: &watch::Receiver<Health>,
        parts: &mut Parts,
    ) -> Result<KernelPath> {
        let Self {
            maps,
            level,
            is_upgrade,
            sweeper,
            failover,
            takeover,
            runner,
        } = self;
        let (news_in, news) = mpsc::unbounded_channel();
        let (link, watching) = failover.start();
        parts.spawn(on_thread("failover", || watching)?);
        let (kernel_path, iptables) = KernelPath::open(options, news_in.clone(), link, repairs)?;
        let rules_in_place = iptables.has_begun();
        parts.spawn(on_thread("iptables", || iptables.run())?);

        let first_sync = || synced(health.clone());
        let upgraded = first_sync();
        parts.spawn(on_thread("conntrack", async move || {
            // Until layout 2's flows are handed over, the host's have entries that look stale.
            if is_upgrade {
                upgraded.await;
            }
            sweeper.run(news).await
        })?);
        if let Some(takeover) = takeover {
            let (waiting, evicted) = (first_sync(), move || _ = news_in.send(News::Disturbed));
            parts.spawn(on_thread("takeover", async || {
                waiting.await;
                rules_in_place.await;
                takeover.run(evicted).await
            })?);
        }
        let (waiting, promoter) = (first_sync(), maps.clone());
        parts.spawn(on_thread("fast-path", async move || {
            waiting.await;
            fast_path::run(promoter, level, runner).await
        })?);
        let (waiting, cleared) = (first_sync(), maps.clone());
        parts.spawn(on_thread("rules", async move || {
            waiting.await;
            fast_path::rules::watch(&cleared, level).await
        })?);
        let (waiting, addresses) = (first_sync(), addresses.clone());
        parts.spawn(on_thread("sweeper", async || {
            waiting.await;
            expiry::run(maps, addresses).await
        })?);
        Ok(kernel_path)
    }
}

/// Waits until the first sync is in the kernel.
pub async fn synced(mut health: watch::Receiver<Health>) {
    if health.wait_for(Health::has_synced).await.is_err() {
        pending::<()>().await;
    }
}

/// Keeps the loading of `explain`'s program off the way to the first served packet.
fn after_sync(
    health: watch::Receiver<Health>,
    load: impl FnOnce() -> Result<()> + Send + 'static,
) -> Result<impl Future<Output = Result<()>>> {
    let loaded = on_thread("explain", async || {
        synced(health).await;
        load().inspect(|()| heap::trim())
    })?;
    Ok(async {
        if let Err(error) = loaded.await {
            warn!("{error:#}");
        }
        pending().await
    })
}
