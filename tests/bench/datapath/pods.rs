//! From a pod, or the host, to a ClusterIP. Each proxy has a node, a client and a backend of its own.

use std::{net::SocketAddr, thread};

use anyhow::Result;
use lab::{Cluster, Family, Frontend, Network, Node, Pod, Proxy, Service, Source};

use crate::{
    Referee, cores,
    race::{ALL, DEFAULT, KUBE_PROXY, Lane, NO_PROXY, OFF, Race, Sample, Target, name_of},
    sockets::{Backend, Work, publish},
    statistics,
};

const OTHER_SERVICES: u16 = 500;
const PROXIES: [Proxy; 6] = [
    Proxy::None,
    Proxy::IPTABLES,
    Proxy::NFTABLES,
    Proxy::SLUICE_OFF,
    Proxy::SLUICE,
    Proxy::SLUICE_ALL,
];

struct Entrant<'a> {
    node: &'a Node,
    client: Pod,
    service: Service,
    backends: [Backend; 2],
    /// On the same pod, at a port that is no Service's.
    bystander: (Backend, SocketAddr),
    _pod: Pod,
}

impl<'a> Entrant<'a> {
    fn new(cluster: &'a Cluster, index: usize) -> Result<Self> {
        let pod = cluster.add_pod("backend", index)?;
        let service = Service::new(&format!("near-{index}"), Family::V4).dual_stack();
        let aside = SocketAddr::new(pod.address(Family::V4), 9001);
        Ok(Self {
            node: cluster.node(index),
            client: cluster.add_pod("client", index)?,
            service: publish(cluster, service.backends(&[&pod]))?,
            backends: [
                Backend::on(&pod, Family::V4)?,
                Backend::on(&pod, Family::V6)?,
            ],
            bystander: (Backend::at(&pod, aside)?, aside),
            _pod: pod,
        })
    }

    fn tcp_exchanges(&self) -> Result<Work<'_>> {
        self.backends[0].tcp_exchanges(&self.client, self.service.cluster_ip())
    }
}

pub fn run(referee: &mut Referee) -> Result<()> {
    let cluster = Cluster::new(Network::Routed, &PROXIES, Source::ApiServer)?;
    let entrants = (0..PROXIES.len()).map(|index| Entrant::new(&cluster, index));
    let entrants = entrants.collect::<Result<Vec<_>>>()?;
    let far_pod = cluster.add_pod("far", 0)?;
    let far = Backend::on(&far_pod, Family::V4)?;
    let far_service = publish(
        &cluster,
        Service::new("far", Family::V4).backends(&[&far_pod]),
    )?;
    let _filler = cluster.api_server()?.fill(Family::V4, OTHER_SERVICES, 5)?;
    for family in Family::BOTH {
        cluster.settle_in(family)?;
    }

    let served = &entrants[1..];
    let with_floors = |default, all| {
        vec![
            Target::new(DEFAULT, KUBE_PROXY, default),
            Target::new(ALL, KUBE_PROXY, all),
            Target::reported(OFF, KUBE_PROXY),
        ]
    };
    let reported = || {
        [DEFAULT, ALL]
            .map(|lane| Target::reported(lane, KUBE_PROXY))
            .to_vec()
    };

    referee.run(race(
        "TCP request and reply",
        served,
        with_floors(1.15, 1.15),
        Entrant::tcp_exchanges,
    )?)?;
    referee.run(race(
        "UDP request and reply",
        served,
        with_floors(1.15, 1.15),
        |it| it.backends[0].udp_exchanges(&it.client, it.service.cluster_ip()),
    )?)?;
    referee.run(race(
        "Connect, request, close",
        served,
        with_floors(0.95, 1.2),
        |it| Ok(it.backends[0].connections(&it.client, it.service.cluster_ip())),
    )?)?;
    referee.run(race("Bulk TCP", served, reported(), |it| {
        it.backends[0].bulk(&it.client, it.service.cluster_ip())
    })?)?;
    referee.run(race("TCP request over IPv6", served, reported(), |it| {
        it.backends[1].tcp_exchanges(
            &it.client,
            it.service.at_in(Frontend::ClusterIp, Family::V6),
        )
    })?)?;
    referee.run(race(
        "TCP request to another node",
        served,
        reported(),
        |it| far.tcp_exchanges(&it.client, far_service.cluster_ip()),
    )?)?;
    referee.run(race(
        "TCP request from the host",
        served,
        reported(),
        |it| it.backends[0].tcp_exchanges(it.node, it.service.cluster_ip()),
    )?)?;
    referee.run(race(
        "TCP requests on two cores",
        served,
        reported(),
        |it| Ok(on_two_cores([it.tcp_exchanges()?, it.tcp_exchanges()?])),
    )?)?;
    let bystanders = vec![
        Target::new(DEFAULT, &[NO_PROXY], 0.97),
        Target::reported(DEFAULT, KUBE_PROXY),
    ];
    referee.run(race(
        "TCP request to no Service",
        &entrants,
        bystanders,
        |it| it.bystander.0.tcp_exchanges(&it.client, it.bystander.1),
    )?)?;

    if referee.wants(statistics::TITLE) {
        let lanes = race(
            statistics::TITLE,
            &entrants[3..],
            vec![],
            Entrant::tcp_exchanges,
        )?
        .lanes;
        statistics::print(cluster.nodes[3..].iter().zip(lanes).collect())?;
    }
    Ok(())
}

fn race<'a>(
    title: &'static str,
    entrants: &'a [Entrant<'a>],
    targets: Vec<Target>,
    work: impl Fn(&'a Entrant<'a>) -> Result<Work<'a>>,
) -> Result<Race<'a>> {
    let lane = |it: &'a Entrant<'a>| Ok(Lane::new(name_of(it.node.agent.proxy()), work(it)?));
    Ok(Race {
        title,
        lanes: entrants.iter().map(lane).collect::<Result<_>>()?,
        targets,
    })
}

fn on_two_cores([mut first, mut second]: [Work<'_>; 2]) -> Work<'_> {
    Box::new(move |turn| {
        let (one, other) = thread::scope(|scope| {
            let other = scope.spawn(|| cores::on_core(1, || second(turn)));
            (first(turn), other.join().expect("no work panics"))
        });
        let (one, other) = (one?, other?);
        Ok(Sample {
            offered: one.offered + other.offered,
            completed: one.completed + other.completed,
            elapsed: one.elapsed.max(other.elapsed),
            p99: one.p99.max(other.p99),
        })
    })
}
