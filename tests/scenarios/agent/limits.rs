//! Services and nodes at their largest. What is too large is refused alone.

use std::{
    fs,
    net::{Ipv4Addr, SocketAddr},
    thread,
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};
use lab::{
    Frontend, Lab, Pod, Protocol, Scenario, Service, Shape, TARGET_PORT, UPLINK,
    address::{LOAD_BALANCER_IPS, NODES},
    eventually, within,
};
use serde_json::{Value, json};

use super::health::{CHECK_PORT, await_event, publish_local};
use crate::support::{
    operator::{
        HEALTH_PORT, await_idle, await_metric, await_status, get, metric, on_node, restart_with,
    },
    traffic::meanwhile,
};

const PATIENCE: Duration = Duration::from_mins(3);
const NOT_PROGRAMMED: &str = "sluice_services_not_programmed";

pub fn scenarios() -> Vec<Scenario> {
    let heavy = [
        Scenario::new(endpoints_fit_up_to_their_limit_and_600_000_are_refused_alone),
        Scenario::new(affinity_fits_up_to_its_limit),
        Scenario::new(pairs_fit_up_to_their_limit),
        Scenario::new(others_commits_do_not_have_a_large_table_made_anew),
        Scenario::new(maglev_serves_4200_ports),
        Scenario::new(maglev_serves_ports_up_to_their_limit),
        Scenario::new(device_beyond_the_limit_is_named_and_served),
    ];
    let light = [
        Scenario::new(oversized_service_alone_is_refused),
        Scenario::new(health_checks_take_one_socket_for_each_service).on_manifests(),
        Scenario::new(six_hundred_ports_in_the_nodes_subnet_cost_the_host_nothing).on_manifests(),
    ];
    let heavy = heavy.map(|it| it.on_manifests().long().spoils_cluster());
    let all = light.into_iter().chain(heavy);
    all.map(|it| it.only(Shape::is_default).in_one_family())
        .collect()
}

/// A small `Local` Service, which must go on changing whatever becomes of the others.
struct Bystander {
    client: Pod,
    backends: [Pod; 2],
    web: Service,
}

impl Bystander {
    fn new(lab: &Lab) -> Result<Self> {
        let backends = [lab.add_pod("old", 0)?, lab.add_pod("new", 0)?];
        Ok(Self {
            client: lab.add_pod("client", 0)?,
            web: publish_local(lab, &[&backends[0]])?,
            backends,
        })
    }

    fn still_changes(&mut self, lab: &Lab) -> Result<()> {
        lab.apply_object(&self.web.clone().backends(&[]).slice(lab.family))?;
        await_status(lab, on_node(lab, CHECK_PORT), "/", 503)?;
        self.backends.reverse();
        let backend = &self.backends[0];
        lab.apply_object(&self.web.clone().backends(&[backend]).slice(lab.family))?;
        await_status(lab, on_node(lab, CHECK_PORT), "/", 200)?;
        self.client.reaches(self.web.cluster_ip(), backend)?;
        // With no change waiting, the agent stays healthy.
        await_idle(lab)?;
        await_status(lab, on_node(lab, HEALTH_PORT), "/livez", 200).map(drop)
    }
}

/// Slice number `n` of `service`, with endpoints that lead nowhere.
fn slice(lab: &Lab, service: &Service, n: u32, endpoints: u32) -> Value {
    let endpoint = |e| json!({ "addresses": [Ipv4Addr::from_bits(0x6440_0000 + (n << 19) + e)] });
    let mut slice = service.slice(lab.family);
    slice["metadata"]["name"] = format!("{}-{n}", service.name()).into();
    slice["endpoints"] = (1..=endpoints).map(endpoint).collect();
    slice
}

fn ports(count: u16) -> Value {
    let port = |n| json!({ "name": format!("p{n}"), "port": n, "targetPort": TARGET_PORT });
    (1..=count).map(port).collect()
}

/// Gives the Service so many ports, which all lead to its backends.
fn apply_with_ports(lab: &Lab, service: &Service, count: u16) -> Result<()> {
    let mut slice = service.slice(lab.family);
    let port = |n| json!({ "name": format!("p{n}"), "port": TARGET_PORT });
    slice["ports"] = (1..=count).map(port).collect();
    lab.apply_object(&slice)?;
    lab.apply_object(&service.clone().with("ports", ports(count)).object())
}

fn await_slowly(lab: &Lab, series: &str, is_reached: impl Fn(f64) -> bool) -> Result<()> {
    let start = Instant::now();
    within(PATIENCE, &format!("{series} is as expected"), || {
        let value = metric(lab, series)?;
        ensure!(is_reached(value), "it is {value}");
        Ok(())
    })?;
    println!("{series} took {:.1?}", start.elapsed());
    Ok(())
}

fn oversized_service_alone_is_refused(lab: &Lab) -> Result<()> {
    let mut bystander = Bystander::new(lab)?;
    let sticky = lab.service("sticky").exposed();
    let sticky = (sticky.with("sessionAffinity", "ClientIP")).backends(&[&bystander.backends[0]]);
    // Two ports with four frontends each make 16,000 pairs of these.
    let slices = [0, 1].map(|n| slice(lab, &sticky, n, 1000));
    slices.iter().try_for_each(|it| lab.apply_object(it))?;
    lab.publish(sticky.clone())?;
    await_event(
        lab,
        "sticky",
        "ServiceNotProgrammed",
        "limit of 10000 pairs",
    )?;
    await_metric(lab, NOT_PROGRAMMED, 1.0)?;
    bystander.still_changes(lab)?;

    lab.delete_object(&sticky.object())?;
    await_metric(lab, NOT_PROGRAMMED, 0.0)
}

/// kube-vip puts each balancer's address on the node's device.
fn health_checks_take_one_socket_for_each_service(lab: &Lab) -> Result<()> {
    const SERVICES: u16 = 150;
    let node = lab.node(0);
    let descriptors =
        || anyhow::Ok(fs::read_dir(format!("/proc/{}/fd", node.agent.pid()?))?.count());
    let before = descriptors()?;
    let services = (0..SERVICES).map(|n| {
        let service = lab.service(&format!("local-{n}")).exposed();
        (service.with("externalTrafficPolicy", "Local")).with("healthCheckNodePort", CHECK_PORT - n)
    });
    let services: Vec<_> = services.collect();
    let ip = |service: &Service| service.at(Frontend::LoadBalancer).ip();
    let change = |verb| {
        let line = |it| format!("address {verb} {}/32 dev {UPLINK}\n", ip(it));
        node.ip(&services.iter().map(line).collect::<String>())
    };
    change("add")?;
    services
        .iter()
        .try_for_each(|it| lab.apply_object(&it.object()))?;
    lab.settle()?;

    let takes_fewer_than = |each, answering_at: &Service| {
        let last = SocketAddr::new(ip(answering_at), CHECK_PORT + 1 - SERVICES);
        eventually("the last port answers", || get(node, last, "/"))?;
        await_status(lab, on_node(lab, HEALTH_PORT), "/healthz", 200)?;
        let grown = descriptors()?.saturating_sub(before);
        ensure!(
            grown < each * usize::from(SERVICES),
            "{grown} more descriptors"
        );
        Ok(())
    };
    takes_fewer_than(2, &services[0])?;
    // With no wildcard address, each port is on the node's address and on its Service's.
    let ranges = [NODES, LOAD_BALANCER_IPS].map(|it| it.get(lab.family).to_string());
    restart_with(lab, &json!({ "nodePortAddresses": ranges }), &[])?;
    takes_fewer_than(3, &services[usize::from(SERVICES) - 1])?;
    node.agent.stop()?;
    change("delete")
}

fn six_hundred_ports_in_the_nodes_subnet_cost_the_host_nothing(lab: &Lab) -> Result<()> {
    let backend = lab.add_pod("backend", 0)?;
    let at = |host, port| SocketAddr::new(NODES.host(host).get(lab.family), port);
    let service = |name, host| {
        let service = lab.service(name).backends(&[&backend]);
        service.with("externalIPs", json!([at(host, 0).ip()]))
    };
    lab.publish(service("older", 201))?;
    apply_with_ports(lab, &service("wide", 200), 600)?;
    lab.settle()?;
    for to in [at(201, 80), at(200, 1), at(200, 600)] {
        lab.node(0).dial(Protocol::Tcp, to)?.answered_by(&backend)?;
    }
    Ok(())
}

fn endpoints_fit_up_to_their_limit_and_600_000_are_refused_alone(lab: &Lab) -> Result<()> {
    let mut bystander = Bystander::new(lab)?;
    // Each endpoint counts for two ports.
    let glutton = lab.service("glutton");
    lab.apply_object(&slice(lab, &glutton, 0, 300_000))?;
    lab.apply_object(&glutton.object())?;
    await_slowly(lab, NOT_PROGRAMMED, |it| it > 0.0)?;
    (lab.node(0).agent).logs(&["default/glutton", "limit of 500000 endpoints"])?;
    bystander.still_changes(lab)?;

    lab.apply_object(&slice(lab, &glutton, 0, 249_990))?;
    await_slowly(lab, NOT_PROGRAMMED, |it| it < 1.0)?;
    ensure!(metric(lab, "sluice_sync_entries")? > 3.0 * 499_980.0);
    bystander.still_changes(lab)
}

fn affinity_fits_up_to_its_limit(lab: &Lab) -> Result<()> {
    let mut bystander = Bystander::new(lab)?;
    let sticky = lab.service("sticky").with("sessionAffinity", "ClientIP");
    lab.apply_object(&slice(lab, &sticky, 0, 5000))?;
    lab.apply_object(&sticky.object())?;
    await_slowly(lab, "sluice_sync_entries", |it| it > 30_000.0)?;
    bystander.still_changes(lab)?;
    await_metric(lab, NOT_PROGRAMMED, 0.0)
}

fn pairs_fit_up_to_their_limit(lab: &Lab) -> Result<()> {
    let mut bystander = Bystander::new(lab)?;
    let ips = (1..1000).map(|n| json!(Ipv4Addr::from_bits(0x6450_0000 + n)));
    let wide = (lab.service("wide")).with("externalIPs", ips.collect::<Value>());
    lab.apply_object(&slice(lab, &wide, 0, 1000))?;
    lab.apply_object(&wide.object())?;
    await_slowly(lab, "sluice_sync_entries", |it| it > 9000.0)?;
    bystander.still_changes(lab)?;
    await_metric(lab, NOT_PROGRAMMED, 0.0)
}

fn maglev_serves_4200_ports(lab: &Lab) -> Result<()> {
    maglev_serves(lab, 42)
}

fn maglev_serves_ports_up_to_their_limit(lab: &Lab) -> Result<()> {
    maglev_serves(lab, 655)
}

/// So many Services, with a hundred ports each.
fn maglev_serves(lab: &Lab, count: u16) -> Result<()> {
    let mut bystander = Bystander::new(lab)?;
    let [first, second] = &bystander.backends;
    let service = |n| {
        let service = lab
            .service(&format!("maglev-{n}"))
            .backends(&[first, second]);
        service.annotated("sluice/algorithm", "maglev")
    };
    let services: Vec<_> = (0..count).map(service).collect();
    services
        .iter()
        .try_for_each(|it| apply_with_ports(lab, it, 100))?;
    // A name, a port, a frontend, a page, and two entries for each backend.
    await_slowly(lab, "sluice_sync_entries", |it| {
        it >= 800.0 * f64::from(count)
    })?;

    let oldest = services[0].clone().backends(&[second]);
    apply_with_ports(lab, &oldest, 100)?;
    for (service, backends) in [(&oldest, 1), (&services[services.len() - 1], 2)] {
        eventually("it has its backends", || {
            let spread = bystander
                .client
                .spread(Protocol::Tcp, service.cluster_ip(), 40)?;
            ensure!(spread.len() == backends, "{spread:?}");
            Ok(())
        })?;
    }
    bystander.still_changes(lab)?;
    await_metric(lab, NOT_PROGRAMMED, 0.0)
}

fn device_beyond_the_limit_is_named_and_served(lab: &Lab) -> Result<()> {
    const LIMIT: usize = 8192;
    let node = lab.node(0);
    let backend = lab.add_pod("backend", 0)?;
    let web = lab.publish(lab.service("web").backends(&[&backend]))?;
    let present = node.run("ip -oneline link")?.lines().count();
    // Bridges get no programs, which would take minutes to attach.
    let add = |n| format!("link add filler{n} type bridge\n");
    node.ip(&(present + 1..LIMIT).map(add).collect::<String>())?;
    let (last, beyond) = (lab.add_pod("last", 0)?, lab.add_pod("beyond", 0)?);
    let has_programs = |pod: &Pod| {
        within(
            PATIENCE,
            &format!("{} has the programs", pod.link()),
            || {
                let status = node.sluice_json("status")?;
                let mut devices = status["devices"].as_array().into_iter().flatten();
                ensure!(devices.any(|it| it["name"] == pod.link() && it["hooks"] != json!([])));
                Ok(())
            },
        )
    };
    has_programs(&last)?;
    node.agent.logs(&[beyond.link(), "limit of 8192 devices"])?;
    beyond.reaches(web.cluster_ip(), &backend)?;
    last.remove()?;
    has_programs(&beyond)
}

/// Each commit interrupts the agent's reading of its table. A new table would know no affinity.
fn others_commits_do_not_have_a_large_table_made_anew(lab: &Lab) -> Result<()> {
    let node = lab.node(0);
    let large = lab.service("large").with("sessionAffinity", "ClientIP");
    let mut names = 0..;
    let commit = || {
        let name = names.next().unwrap_or(0_u32);
        node.run(&format!("nft add table inet other{name}"))
            .map(drop)
    };
    meanwhile(commit, || {
        lab.apply_object(&slice(lab, &large, 0, 2000))?;
        lab.apply_object(&large.object())?;
        lab.settle()?;
        // The agent looks each second, and does not say when it has.
        thread::sleep(Duration::from_secs(5));
        lab.settle()
    })?;
    let repairs = metric(lab, "sluice_node_repairs_total{kind=\"rule\"}")?;
    ensure!(repairs == 0.0, "{repairs} repairs");
    Ok(())
}
