//! The loop that turns changes into writes to the maps and the nftables table. A lone change is
//! written at once, and a burst is whatever has queued up during the last sync.

mod audit;
mod pace;

use std::{
    collections::BTreeSet,
    mem,
    net::IpAddr,
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::{Result, bail};
use jiff::Timestamp;
use tokio::{
    sync::{oneshot, watch},
    time::{MissedTickBehavior, interval, sleep_until},
};
use tracing::{debug, error, info};

use self::{audit::Auditor, pace::Pace};
use super::{
    kernel_path::{GLANCE, KernelPath},
    local::LocalServices,
    own_node::OwnNode,
    source::Feed,
};
use crate::{
    agent::{
        health::{Health, node_ports::Checks},
        metrics::sync::{Scope, SyncMetrics},
    },
    bpf::maps::Maps,
    k8s::events::{Events, Reason, Subject},
    model::{Name, cluster::Cluster, node::Node},
    services::{
        plan::node_state::{NodeState, Rules},
        reconcile::{Reconciler, Report, Review, store::Stores, write_behind::WriteBehind},
    },
    sweeper,
};

pub struct Inputs {
    pub rules: Rules,
    pub node_ip: Option<IpAddr>,
    /// The longest pause between two syncs.
    pub period: Duration,
    pub changes: Feed,
    /// Changes once they are known.
    pub addresses: watch::Receiver<BTreeSet<IpAddr>>,
    /// Comes when every device has its programs.
    pub covered: oneshot::Receiver<()>,
}

/// Who learns how a sync went.
pub struct Audience {
    pub health: watch::Sender<Health>,
    pub checks: watch::Sender<Checks>,
    pub metrics: SyncMetrics,
    pub events: Events,
    /// Turns true with the first sync that wrote all it had to.
    pub is_programmed: watch::Sender<bool>,
}

pub async fn run(
    mut inputs: Inputs,
    maps: Arc<Maps>,
    mut kernel_path: KernelPath,
    mut audience: Audience,
) -> Result<()> {
    let Feed { lists, wants_peers } = inputs.changes;
    let first_writes = WriteBehind::start_if(maps.are_new())?;
    let mut reconciler = Reconciler::adopt(Stores::behind(&maps, &first_writes))?;
    let (mut cluster, mut arrivals) = lists.complete().await?;
    check_independence(&inputs.rules, &cluster)?;
    inputs.addresses.changed().await?;
    let mut covered = Some(inputs.covered);
    let mut auditor = Auditor::new(inputs.period);
    let mut node = Node::default().with_primary(inputs.node_ip);
    let mut own_node = OwnNode::default();
    let mut local = LocalServices::default();
    let mut touched: BTreeSet<_> = cluster.service_names().cloned().collect();
    let mut scope = Scope::Full;
    let mut failures = Vec::new();
    let mut pace = Pace::new(inputs.period);
    let mut burst = Vec::new();
    let mut glances = interval(GLANCE);
    glances.set_missed_tick_behavior(MissedTickBehavior::Delay);
    audience.metrics.queue(cluster.counts());
    loop {
        let start = Instant::now();
        audience
            .health
            .send_modify(|health| health.start_sync(start));
        own_node.note(&inputs.rules.node_name, cluster.node().is_some());
        // A node whose Node is deleted goes on as it was.
        if let Some(current) = cluster.node() {
            node = current.clone().with_primary(inputs.node_ip);
        }
        let node_state = NodeState::new(
            &inputs.rules,
            &node,
            cluster.service_cidrs(),
            &inputs.addresses.borrow_and_update(),
        );
        for name in &touched {
            local.update(name, &cluster, &node_state);
        }
        let has_news = scope == Scope::Full || !touched.is_empty();
        let mut report =
            reconciler.begin_sync(&cluster, mem::take(&mut touched), node_state.clone(), start);
        wants_peers.send_if_modified(|wants| mem::replace(wants, report.wants_peers) != *wants);
        // No program reads new maps yet, so the table need not wait for them.
        let is_table_first = scope == Scope::Full && maps.are_new();
        if !is_table_first {
            finish(&mut reconciler, &mut report, &first_writes, &maps)?;
        }
        let (routes, ports) = (mem::take(&mut report.routes), local.health_check_ports());
        let objects = kernel_path.update(routes, &node_state, report.wants_peers, ports);
        if is_table_first {
            finish(&mut reconciler, &mut report, &first_writes, &maps)?;
        }
        let objects = objects.map_err(|error| report.failures.push(error));
        if report.written > 0 || objects != Ok(0) {
            let (entries, objects) = (report.written, objects.unwrap_or(0));
            debug!("wrote {entries} map entries and {objects} objects of the table");
        }
        if has_news || report.written > 0 {
            audience.metrics.record(scope, start.elapsed(), &report);
        }
        audience.tell_problems(&report, &cluster, &mut failures);
        let review = reconciler.review(mem::take(&mut kernel_path.refused), Instant::now());
        audience.tell_setbacks(&review, &cluster);
        if mem::replace(&mut scope, Scope::Partial) == Scope::Full {
            info!("serving {} Services", cluster.service_names().count());
        }
        if failures.is_empty() {
            audience
                .is_programmed
                .send_if_modified(|was| !mem::replace(was, true));
            // If the devices' thread has ended, it has an error of its own to end the agent with.
            if let Some(covered) = covered.take()
                && covered.await.is_err()
            {
                return std::future::pending().await;
            }
            audience.tell_success(&local, &node_state, &reconciler);
        }
        audience.tell_health(&cluster, failures.is_empty());

        let most = arrivals.max_capacity();
        let next_sync = pace.next(failures.is_empty(), &review, Instant::now());
        loop {
            tokio::select! {
                1.. = arrivals.recv_many(&mut burst, most) => {}
                changed = inputs.addresses.changed() => changed?,
                () = kernel_path.outdated() => {}
                () = sleep_until(next_sync.into()) => {}
                () = sleep_until(auditor.next) => auditor.audit(&mut reconciler, &audience.metrics)?,
                _ = glances.tick() => match kernel_path.guard() {
                    Ok(()) => continue,
                    // The sync tries again, and reports it.
                    Err(error) => debug!("{error:#}"),
                },
            }
            break;
        }
        let silent = kernel_path.failover.silent.borrow_and_update().clone();
        cluster.set_silent(silent, &mut touched);
        for change in burst.drain(..) {
            audience.metrics.queue(cluster.apply(change, &mut touched));
        }
    }
}

fn finish(
    reconciler: &mut Reconciler,
    report: &mut Report,
    writes: &WriteBehind,
    maps: &Maps,
) -> Result<()> {
    sweeper::deleted::note(&report.routes);
    reconciler.finish_sync(report);
    writes.finish()?;
    if report.written > 0 {
        maps.new_service_epoch()?;
    }
    Ok(())
}

impl Audience {
    /// A failure is logged when it arises, not at each retry.
    fn tell_problems(&self, report: &Report, cluster: &Cluster, failures: &mut Vec<String>) {
        for (name, problem) in &report.refusals {
            let service = subject(name, cluster);
            self.events
                .report(service, Reason::of(problem), problem.to_string());
        }
        let current = report.failures.iter().map(|failure| format!("{failure:#}"));
        let known: BTreeSet<_> = mem::replace(failures, current.collect())
            .into_iter()
            .collect();
        for failure in failures.iter().filter(|failure| !known.contains(*failure)) {
            error!("{failure}; trying again");
        }
        if failures.is_empty() && !known.is_empty() {
            info!("every change is in the kernel again");
        }
    }

    /// In one step, since the ports open as soon as the first sync is complete.
    fn tell_health(&self, cluster: &Cluster, is_complete: bool) {
        if is_complete {
            super::vitals::note_sync();
        }
        self.health.send_modify(|health| {
            health.is_node_eligible = cluster.node().is_some_and(|node| !node.is_draining);
            if is_complete {
                health.complete_sync(Timestamp::now());
            }
        });
    }

    fn tell_setbacks(&self, review: &Review, cluster: &Cluster) {
        for (name, cause) in &review.arisen {
            let note = format!("not programmed in full: {cause}");
            (self.events).report(subject(name, cluster), Reason::NotProgrammed, note);
        }
        for name in &review.ended {
            if cluster.service(name).is_some() {
                info!("Service {name} is programmed in full now");
            }
        }
        self.metrics.not_programmed.set(review.count as u64);
    }

    fn tell_success(&mut self, local: &LocalServices, node: &NodeState, reconciler: &Reconciler) {
        let (now, mut checks) = (Timestamp::now(), local.checks(node));
        for check in checks.values_mut() {
            if reconciler.is_shut_out(&check.service.name) {
                check.local_endpoints = 0;
            }
        }
        self.checks
            .send_if_modified(|known| mem::replace(known, checks) != *known);
        self.metrics
            .complete(now, |family, policy| local.ports_elsewhere(family, policy));
    }
}

fn subject(name: &Name, cluster: &Cluster) -> Subject {
    Subject {
        name: name.clone(),
        uid: cluster.service(name).and_then(|it| it.uid.clone()),
    }
}

/// Such an agent works while something else translates for it, and never again after a reboot.
pub fn check_independence(rules: &Rules, cluster: &Cluster) -> Result<()> {
    for server in &rules.api_servers {
        if let Some(service) = cluster.service_at(server.ip()) {
            bail!(
                "the API server's address {server} is the ClusterIP of Service {service}, which \
                 nothing translates before the agent has reached it: give its real address with --master"
            );
        }
    }
    Ok(())
}
