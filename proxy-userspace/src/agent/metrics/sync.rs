//! The metrics of syncs. One sync serves both IP families, so it counts under both values of
//! kube-proxy's label `ip_family`.

use std::{sync::atomic::AtomicU64, time::Duration};

use jiff::Timestamp;
use prometheus_client::{
    metrics::{
        counter::Counter,
        family::Family as Series,
        gauge::Gauge,
        histogram::{Histogram, exponential_buckets},
    },
    registry::Registry,
};
use proxy_common::net::Family;

use crate::{
    k8s::metrics::add,
    model::{
        cluster::ChangeCounts,
        service::{Policy, Service},
        slice::Trigger,
    },
    services::reconcile::{Drift, Report},
};

type Label = (&'static str, &'static str);
type ByFamily<M> = Series<[Label; 1], M>;
type PolicyOf = fn(&Service) -> Policy;

/// Bounds the memory of an agent whose syncs keep failing.
const MOST_WAITING: usize = 1 << 16;
const FAMILIES: [Family; 2] = [Family::V4, Family::V6];
const POLICIES: [(&str, PolicyOf); 2] = [
    ("internal", |service| service.internal_policy),
    ("external", |service| service.external_policy),
];

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Scope {
    /// The first, which compares every Service with what the maps hold.
    Full,
    Partial,
}

pub struct SyncMetrics {
    /// Changes from before this say nothing of this agent's speed.
    started: Timestamp,
    /// Of the slices that are not in the kernel yet.
    waiting: Vec<Trigger>,
    duration: ByFamily<Histogram>,
    full_duration: ByFamily<Histogram>,
    partial_duration: ByFamily<Histogram>,
    programming: ByFamily<Histogram>,
    last_queued: ByFamily<Gauge<f64, AtomicU64>>,
    last_synced: ByFamily<Gauge<f64, AtomicU64>>,
    no_local_endpoints: Series<[Label; 2], Gauge<u64, AtomicU64>>,
    services: Changes,
    slices: Changes,
    entries: Gauge<u64, AtomicU64>,
    written: Gauge<u64, AtomicU64>,
    drift: Series<[Label; 1], Counter>,
    pub not_programmed: Gauge<u64, AtomicU64>,
}

struct Changes {
    total: Counter,
    pending: Gauge<u64, AtomicU64>,
}

impl SyncMetrics {
    pub fn register(registry: &mut Registry) -> Self {
        let entries = add(
            registry,
            "sluice_sync_entries",
            "Entries in the Service maps after the last sync",
            Gauge::default(),
        );
        let written = add(
            registry,
            "sluice_sync_written_entries",
            "Entries that the last sync wrote or removed",
            Gauge::default(),
        );
        let drift = add(
            registry,
            "sluice_map_repairs",
            "Entries of the Service maps that something else had changed",
            Series::default(),
        );
        let not_programmed = add(
            registry,
            "sluice_services_not_programmed",
            "Services that are not programmed in full, for a cause of their own",
            Gauge::default(),
        );
        let registry = registry.sub_registry_with_prefix("kubeproxy");
        let mut histogram = |name, help, new: fn() -> Histogram| {
            let series = add(registry, name, help, ByFamily::new_with_constructor(new));
            for family in FAMILIES {
                drop(series.get_or_create(&[label(family)]));
            }
            series
        };
        let doubling = || Histogram::new(exponential_buckets(0.001, 2.0, 15));
        Self {
            started: Timestamp::now(),
            waiting: Vec::new(),
            duration: histogram(
                "sync_proxy_rules_duration_seconds",
                "How long a sync took",
                doubling,
            ),
            full_duration: histogram(
                "sync_full_proxy_rules_duration_seconds",
                "How long the first sync took",
                doubling,
            ),
            partial_duration: histogram(
                "sync_partial_proxy_rules_duration_seconds",
                "How long a later sync took",
                doubling,
            ),
            programming: histogram(
                "network_programming_duration_seconds",
                "From a change of a pod or a Service until its EndpointSlice was in the kernel",
                programming_histogram,
            ),
            last_queued: add(
                registry,
                "sync_proxy_rules_last_queued_timestamp_seconds",
                "When the last change came",
                Series::default(),
            ),
            last_synced: add(
                registry,
                "sync_proxy_rules_last_timestamp_seconds",
                "When the last sync succeeded",
                Series::default(),
            ),
            no_local_endpoints: add(
                registry,
                "sync_proxy_rules_no_local_endpoints_total",
                "Service ports with a Local traffic policy whose endpoints are all on other nodes",
                Series::default(),
            ),
            services: Changes::register(registry, "service", "Services"),
            slices: Changes::register(registry, "endpoint", "EndpointSlices"),
            entries,
            written,
            drift,
            not_programmed,
        }
    }

    pub fn queue(&mut self, arrived: ChangeCounts) {
        if arrived.services + arrived.slices > 0 {
            stamp(&self.last_queued, Timestamp::now());
        }
        self.services.queue(arrived.services);
        self.slices.queue(arrived.slices);
        let room = MOST_WAITING - self.waiting.len();
        let triggers = arrived.triggers.into_iter();
        self.waiting.extend(
            triggers
                .filter(|trigger| trigger.at >= self.started)
                .take(room),
        );
    }

    pub fn record(&self, scope: Scope, took: Duration, report: &Report) {
        let of_scope = match scope {
            Scope::Full => &self.full_duration,
            Scope::Partial => &self.partial_duration,
        };
        for series in [&self.duration, of_scope] {
            for family in FAMILIES {
                series
                    .get_or_create(&[label(family)])
                    .observe(took.as_secs_f64());
            }
        }
        self.entries.set(report.entries as u64);
        self.written.set(report.written);
    }

    pub fn count_drift(&self, drift: &Drift) {
        self.drift
            .get_or_create(&[("map", drift.map)])
            .inc_by(drift.entries);
    }

    /// Every change so far is in the kernel.
    pub fn complete(
        &mut self,
        now: Timestamp,
        ports_elsewhere: impl Fn(Family, PolicyOf) -> usize,
    ) {
        stamp(&self.last_synced, now);
        self.services.pending.set(0);
        self.slices.pending.set(0);
        for trigger in self.waiting.drain(..) {
            let family = if trigger.is_v4 {
                Family::V4
            } else {
                Family::V6
            };
            let latency = now.duration_since(trigger.at).as_secs_f64().max(0.0);
            self.programming
                .get_or_create(&[label(family)])
                .observe(latency);
        }
        for family in FAMILIES {
            for (name, policy) in POLICIES {
                let labels = [label(family), ("traffic_policy", name)];
                let ports = ports_elsewhere(family, policy);
                self.no_local_endpoints
                    .get_or_create(&labels)
                    .set(ports as u64);
            }
        }
    }
}

impl Changes {
    fn register(registry: &mut Registry, stem: &str, kind: &str) -> Self {
        let name = format!("sync_proxy_rules_{stem}_changes");
        let waiting = format!("Changes of {kind} that are not in the kernel yet");
        Self {
            total: add(
                registry,
                &name,
                &format!("Changes of {kind}"),
                Counter::default(),
            ),
            pending: add(
                registry,
                &format!("{name}_pending"),
                &waiting,
                Gauge::default(),
            ),
        }
    }

    fn queue(&self, changes: u64) {
        self.total.inc_by(changes);
        self.pending.inc_by(changes);
    }
}

fn label(family: Family) -> Label {
    match family {
        Family::V4 => ("ip_family", "IPv4"),
        Family::V6 => ("ip_family", "IPv6"),
    }
}

fn stamp(series: &ByFamily<Gauge<f64, AtomicU64>>, time: Timestamp) {
    for family in FAMILIES {
        series
            .get_or_create(&[label(family)])
            .set(time.as_duration().as_secs_f64());
    }
}

/// kube-proxy's buckets, so that a quantile over nodes of both kinds is sound.
fn programming_histogram() -> Histogram {
    let seconds = (1..60)
        .chain((60..120).step_by(5))
        .chain((120..=300).step_by(30));
    Histogram::new([0.25, 0.5].into_iter().chain(seconds.map(f64::from)))
}
