//! Writes each sync to netfilter, and restores the rules that a firewall's reload removes.

use std::{
    collections::BTreeSet,
    time::{Duration, Instant},
};

use anyhow::Result;
use proxy_common::{
    net::{L4Addr, Protocol},
    node::FastPath,
};
use tokio::{
    sync::{mpsc, watch},
    time::timeout,
};
use tracing::warn;

use crate::{
    bpf::lookup::HAS_NODE_PORTS,
    config::Config,
    failover,
    linux::netlink::Interrupted,
    model::{node::PodDetection, route::RouteChange},
    nat::{
        self, Nat,
        iptables::{self, InPlace},
    },
    node::{
        devices::repairs::{Drift, Repairs},
        tuning,
    },
    services::plan::node_state::NodeState,
    sweeper::stale::News,
};

/// How often the rules are looked at. Hearing of changes would slow down Sluice's own commits.
pub const GLANCE: Duration = Duration::from_secs(1);
/// However busy the other users of nftables are, reading the table takes a hundredth of a CPU.
const REST_PER_READ: u32 = 100;

#[derive(Clone)]
pub struct Options {
    masquerade_mark: u32,
    pod_detection: PodDetection,
    /// kube-proxy lets its traffic through a host's firewall in every mode but nftables.
    has_filter_rules: bool,
    fast_path: FastPath,
}

impl Options {
    pub fn of(config: &Config) -> Self {
        Self {
            masquerade_mark: config.masquerade_mark,
            pod_detection: config.rules.pod_detection.clone(),
            has_filter_rules: config.mode != "nftables",
            fast_path: config.fast_path,
        }
    }

    /// A caller that wants the table as it is in the kernel sets `in_iptables` from
    /// [`iptables::in_place`].
    pub fn node(&self, state: &NodeState, has_peers: bool) -> nat::Node {
        nat::Node {
            masquerade_mark: self.masquerade_mark,
            pod_detection: self.pod_detection.clone(),
            pod_sources: state.pod_sources.clone(),
            addresses: state.addresses.clone(),
            primary_addresses: state.ips.clone(),
            has_peers,
            programs_open_flows: self.fast_path.opens_flows(),
            in_iptables: InPlace::default(),
        }
    }

    pub fn iptables(
        &self,
        node: &nat::Node,
        health_check_ports: BTreeSet<u16>,
    ) -> iptables::Wanted {
        iptables::Wanted {
            service_mark: node.service_mark(),
            filter: self.has_filter_rules.then(|| iptables::Filter {
                masquerade_mark: self.masquerade_mark,
                drops_invalid: !tuning::is_liberal(),
                health_check_ports,
            }),
        }
    }
}

/// What the keeper of iptables' rules is told, once the table is ready for it.
#[derive(Clone, Default, PartialEq)]
struct Order {
    wanted: iptables::Wanted,
    /// The rules without which the table, as it is written, would not work.
    relies_on: InPlace,
}

pub struct KernelPath {
    options: Options,
    nat: Nat,
    orders: watch::Sender<Order>,
    in_iptables: watch::Receiver<Option<InPlace>>,
    sweeper: mpsc::UnboundedSender<News>,
    /// The UDP routes that the sweeper must not hear of before the table has them.
    unswept: Vec<RouteChange>,
    /// The frontends whose routes the table did not take at the last update, and why.
    pub refused: Vec<(L4Addr, String)>,
    pub failover: failover::Link,
    repairs: Repairs,
    next_read: Instant,
}

impl KernelPath {
    pub fn open(
        options: Options,
        sweeper: mpsc::UnboundedSender<News>,
        failover: failover::Link,
        repairs: Repairs,
    ) -> Result<(Self, IptablesKeeper)> {
        let (orders, its_orders) = watch::channel(Order::default());
        let (in_place, in_iptables) = watch::channel(None);
        let keeper = IptablesKeeper {
            orders: its_orders,
            in_place,
            sweeper: sweeper.clone(),
            repairs: repairs.clone(),
        };
        let kernel_path = Self {
            options,
            nat: Nat::open()?,
            orders,
            in_iptables,
            sweeper,
            unswept: Vec::new(),
            refused: Vec::new(),
            failover,
            repairs,
            next_read: Instant::now(),
        };
        Ok((kernel_path, keeper))
    }

    /// Waits until a rule in iptables has come or gone, or the silent backends are others. Either
    /// takes an [update](Self::update).
    pub async fn outdated(&mut self) {
        // A part that has ended has an error of its own to end the agent with.
        tokio::select! {
            Ok(()) = self.in_iptables.changed() => {}
            Ok(()) = self.failover.silent.changed() => {}
            else => std::future::pending().await,
        }
    }

    /// Returns how many of the table's objects it wrote. After a failure the next call catches up.
    pub fn update(
        &mut self,
        routes: Vec<RouteChange>,
        state: &NodeState,
        has_peers: bool,
        health_check_ports: BTreeSet<u16>,
    ) -> Result<usize> {
        let mut node = self.options.node(state, has_peers);
        let wanted = self.options.iptables(&node, health_check_ports);
        // After a restart the rules are there already, and the table must not change.
        let relies_on = (*self.in_iptables.borrow_and_update())
            .unwrap_or_else(|| iptables::in_place(&wanted).unwrap_or_default());
        node.in_iptables = relies_on;

        let written = self.nat.update(&routes, node);
        let leased = self.nat.renew_lease();
        self.failover.tell(&routes);
        self.unswept.extend(
            routes
                .into_iter()
                .filter(|(socket, _)| socket.protocol == Protocol::UDP),
        );
        self.refused = self.nat.take_refused();
        let refused: BTreeSet<_> = self.refused.iter().map(|(socket, _)| socket).collect();
        self.unswept.retain(|(socket, _)| !refused.contains(socket));
        let written = written?;
        let has_lost_rules = !relies_on.covers(self.orders.borrow().relies_on);
        let order = Order { wanted, relies_on };
        self.orders
            .send_if_modified(|known| std::mem::replace(known, order) != *known);
        let addresses = state
            .addresses
            .iter()
            .filter(|(_, role)| role.intersects(HAS_NODE_PORTS));
        let addresses = addresses.map(|&(ip, _)| ip.into()).collect();
        let routes = std::mem::take(&mut self.unswept);
        self.tell_sweeper(News::Synced(routes, addresses));
        if written.was_disturbed {
            self.note_repair(written.objects);
        } else if has_lost_rules {
            self.tell_sweeper(News::Disturbed);
        }
        leased.map(|()| written.objects)
    }

    /// Repairs the table if anybody has changed it.
    pub fn guard(&mut self) -> Result<()> {
        let start = Instant::now();
        let is_in_doubt = self.nat.is_in_doubt()?;
        let is_flushed = is_in_doubt
            && self
                .nat
                .is_flushed()
                .unwrap_or_else(|it| !it.is::<Interrupted>());
        if is_flushed || is_in_doubt && start >= self.next_read {
            let repaired = if is_flushed {
                self.nat.repair()?
            } else {
                self.nat.audit()?
            };
            self.next_read = Instant::now() + start.elapsed() * REST_PER_READ;
            if repaired > 0 {
                self.note_repair(repaired);
            }
        }
        self.nat.renew_lease()
    }

    fn note_repair(&self, objects: usize) {
        let finding = format!(
            "something else has changed table inet {}, in {objects} places",
            nat::TABLE
        );
        self.repairs.count(Drift::Rule, finding);
        // What has hit the table may have hit iptables' too.
        self.orders.send_modify(|_| {});
        self.tell_sweeper(News::Disturbed);
    }

    /// A sweeper that has ended has an error of its own to end the agent with.
    fn tell_sweeper(&self, news: News) {
        let _ = self.sweeper.send(news);
    }
}

/// Keeps the rules in iptables' tables, from the first sync on. It has a thread of its own, since a
/// legacy table's lock may be held for long.
pub struct IptablesKeeper {
    orders: watch::Receiver<Order>,
    in_place: watch::Sender<Option<InPlace>>,
    sweeper: mpsc::UnboundedSender<News>,
    repairs: Repairs,
}

impl IptablesKeeper {
    /// Waits until the rules have been written once.
    pub fn has_begun(&self) -> impl Future<Output = ()> + use<> {
        let mut in_place = self.in_place.subscribe();
        async move { _ = in_place.wait_for(Option::is_some).await }
    }

    pub async fn run(mut self) -> Result<()> {
        self.orders.changed().await?;
        let (mut last_wanted, mut homes, mut complaint) = (None, BTreeSet::new(), String::new());
        loop {
            let Order { wanted, relies_on } = self.orders.borrow_and_update().clone();
            let outcome = iptables::ensure(&wanted, relies_on);
            // A chain that somebody has just made has lost nothing.
            let is_news =
                last_wanted.replace(wanted) != last_wanted || !outcome.homes.is_subset(&homes);
            homes = outcome.homes;
            if !is_news && !outcome.changed.is_empty() {
                let tables = outcome.changed.join(", ");
                let finding = format_args!("Sluice's rules were not right in {tables}");
                self.repairs.count(Drift::Rule, finding);
            }
            if !outcome.changed.is_empty() {
                // Meanwhile UDP flows may have begun without translation.
                let _ = self.sweeper.send(News::Disturbed);
            }
            let failures = outcome.failures.join("; ");
            if !failures.is_empty() && failures != complaint {
                warn!("{failures}; trying again every {GLANCE:?}");
            }
            complaint = failures;
            let in_place = Some(outcome.in_place);
            self.in_place
                .send_if_modified(|known| std::mem::replace(known, in_place) != in_place);
            if let Ok(changed) = timeout(GLANCE, self.orders.changed()).await {
                changed?;
            }
        }
    }
}
