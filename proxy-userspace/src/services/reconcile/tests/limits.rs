//! Each limit, met and then exceeded by one, beside a small Service that must go on changing.

use std::{net::Ipv4Addr, time::Duration};

use super::*;
use crate::services::memory::{self, Memory};

const SMALL: u8 = 1;
const LARGE: u8 = 2;

fn ips(first: u8, count: u32) -> impl Iterator<Item = IpAddr> {
    (1..=count).map(move |n| Ipv4Addr::from_bits((u32::from(first) << 24) + n).into())
}

/// It has one port, one frontend and one address.
fn plain(number: u8) -> Service {
    Service {
        load_balancer_ips: Vec::new(),
        ..service(number, 80, false, 0)
    }
}

fn with(number: u8, service: Service, endpoints: impl Iterator<Item = IpAddr>) -> [Change; 2] {
    let one = slice(number, &[1]);
    let endpoint = |ip| Endpoint {
        ip,
        ..one.endpoints[0].clone()
    };
    let endpoints = endpoints.map(endpoint).collect();
    [
        Change::Services(Update::Changed(name(number), Some(service))),
        Change::Slices(Update::Changed(
            name(number),
            Some(Slice { endpoints, ..one }),
        )),
    ]
}

struct Rig {
    reconciler: Reconciler,
    cluster: Cluster,
    now: Instant,
}

impl Rig {
    fn new() -> Self {
        let nodes = Fake(Handle::default(), |kernel| &mut kernel.nodes);
        let [stores, _] = memory::stores(Memory::copy_of(&nodes).unwrap());
        let mut rig = Self {
            reconciler: Reconciler::adopt(stores).unwrap(),
            cluster: empty_cluster(),
            now: Instant::now(),
        };
        rig.sync([Change::Peers(Update::Listed([other_node(1)].into()))]);
        rig.sync(with(SMALL, plain(SMALL), ips(11, 1)));
        rig
    }

    fn sync(&mut self, changes: impl IntoIterator<Item = Change>) -> (Report, Review) {
        let report = self.begin_sync(changes);
        (report, self.reconciler.review(Vec::new(), self.now))
    }

    fn begin_sync(&mut self, changes: impl IntoIterator<Item = Change>) -> Report {
        let mut touched = BTreeSet::new();
        for change in changes {
            self.cluster.apply(change, &mut touched);
        }
        let report = (self.reconciler).sync(&self.cluster, touched, NodeState::default(), self.now);
        assert!(report.failures.is_empty(), "{:?}", report.failures);
        report
    }
}

/// `large` gives a Service and its number of endpoints: for 0 at the limit, and for 1 above it.
fn check_limit(words: &str, large: impl Fn(u32) -> (Service, u32)) {
    let large = |excess| {
        let (service, endpoints) = large(excess);
        with(LARGE, service, ips(12, endpoints))
    };
    let mut rig = Rig::new();
    let (report, review) = rig.sync(large(1));
    assert_eq!(
        (
            report.written - rig.reconciler.nodes.mirror().len() as u64,
            review.next_try
        ),
        (0, None)
    );
    let [(refused, cause)] = &review.arisen[..] else {
        panic!("{review:?}");
    };
    assert!(*refused == name(LARGE) && cause.contains(words), "{cause}");
    assert!(rig.reconciler.is_shut_out(refused));

    rig.now += Duration::from_mins(1);
    let (report, review) = rig.sync(large(0));
    assert_eq!((review.count, review.ended), (0, vec![name(LARGE)]));
    assert!(!report.routes.is_empty());

    let (report, review) = rig.sync(with(SMALL, plain(SMALL), ips(13, 1)));
    assert_eq!((report.routes.len(), review.count), (1, 0));
}

#[test]
#[ignore = "long"]
fn limit_of_service_ports() {
    check_limit("65536 Service ports", |excess| {
        let port = |n: u32| service::Port {
            name: n.to_string(),
            protocol: [Protocol::TCP, Protocol::UDP][n as usize % 2],
            number: u16::try_from(n / 2 + 1).unwrap(),
            node_port: None,
        };
        let ports = (0..65_535 + excess).map(port).collect();
        (
            Service {
                ports,
                ..plain(LARGE)
            },
            0,
        )
    });
}

#[test]
#[ignore = "long"]
fn limit_of_frontends() {
    check_limit("131072 frontends", |excess| {
        let port = |n: u16| service::Port {
            name: n.to_string(),
            protocol: Protocol::TCP,
            number: n + 1,
            node_port: (u32::from(n) <= excess).then_some(30_000 + n),
        };
        let (ports, external_ips) = ((0..2).map(port).collect(), ips(14, 65_534).collect());
        (
            Service {
                external_ips,
                ports,
                ..plain(LARGE)
            },
            0,
        )
    });
}

#[test]
#[ignore = "long"]
fn limit_of_addresses() {
    check_limit("130000 addresses", |excess| {
        let external_ips = ips(14, 129_998 + excess).collect();
        (
            Service {
                external_ips,
                ..plain(LARGE)
            },
            0,
        )
    });
}

#[test]
fn limit_of_source_ranges() {
    check_limit("131072 source ranges", |excess| {
        let source_ranges = ips(14, 131_072 + excess).map(Into::into).collect();
        (
            Service {
                source_ranges,
                ..service(LARGE, 80, false, 0)
            },
            0,
        )
    });
}

#[test]
#[ignore = "long"]
fn limit_of_endpoints() {
    check_limit("500000 endpoints", |excess| {
        (plain(LARGE), 499_999 + excess)
    });
}

#[test]
#[ignore = "long"]
fn limit_of_endpoints_under_least_connections() {
    check_limit("250000 endpoints under least-connections", |excess| {
        let algorithm = Some(Algorithm::LEAST_CONNECTIONS);
        (
            Service {
                algorithm,
                ..plain(LARGE)
            },
            250_000 + excess,
        )
    });
}

#[test]
#[ignore = "long"]
fn limit_of_endpoints_with_direct_server_return() {
    check_limit("250000 endpoints with direct", |excess| {
        let forwarding = Forwarding::Dsr;
        (
            Service {
                forwarding,
                ..service(LARGE, 80, false, 0)
            },
            250_000 + excess,
        )
    });
}

#[test]
fn limit_of_pairs() {
    check_limit("2000000 pairs", |excess| {
        let external_ips = ips(14, 999).collect();
        (
            Service {
                external_ips,
                ..plain(LARGE)
            },
            2000 + excess,
        )
    });
}

fn sticky() -> Service {
    Service {
        affinity: Some(60),
        external_ips: ips(14, 9).collect(),
        ..plain(LARGE)
    }
}

#[test]
fn limit_of_pairs_under_affinity() {
    check_limit("10000 pairs", |excess| (sticky(), 1000 + excess));
}

#[test]
fn service_that_outgrows_a_limit_keeps_its_number_of_endpoints_as_they_are_replaced() {
    let mut rig = Rig::new();
    rig.sync(with(LARGE, sticky(), ips(12, 3)));
    let (report, review) = rig.sync(with(LARGE, sticky(), ips(12, 3000).skip(1)));
    assert_eq!((report.routes.len(), review.arisen.len()), (10, 1));
    for (_, route) in report.routes {
        let endpoints = route.unwrap().port.endpoints.clone();
        assert!(
            endpoints
                .iter()
                .map(|it| it.0.address.ip())
                .eq(ips(12, 4).skip(1))
        );
    }

    // Its next change waits for a moment, and is no new Event.
    let (report, review) = rig.sync(with(LARGE, sticky(), ips(12, 3000).skip(2)));
    assert_eq!(report.written, 0);
    rig.now = review.next_try.unwrap();
    let (report, review) = rig.sync([]);
    assert!(report.written > 0 && review.arisen.is_empty() && review.next_try.is_none());
}

#[test]
fn service_that_the_table_refuses_is_reported_once_and_tried_ever_less_often() {
    let mut rig = Rig::new();
    let mut report = rig.begin_sync(with(LARGE, plain(LARGE), ips(12, 1)));
    for seconds in [1, 2, 4, 8, 16, 32, 60, 60] {
        let refused = report.routes.iter().map(|it| (it.0, "no".to_owned()));
        let review = rig.reconciler.review(refused.collect(), rig.now);
        assert_eq!(review.arisen.len(), usize::from(seconds == 1));
        assert_eq!(
            review.next_try,
            Some(rig.now + Duration::from_secs(seconds))
        );
        assert!(rig.sync([]).0.routes.is_empty());
        rig.now += Duration::from_secs(seconds);
        report = rig.begin_sync([]);
    }
    assert_eq!(
        rig.reconciler.review(Vec::new(), rig.now).ended,
        [name(LARGE)]
    );
}
