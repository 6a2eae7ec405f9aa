//! Every kind of client reaches every kind of backend, through every kind of frontend.

use anyhow::{Context, Result, ensure};
use lab::{Family, Frontend, Lab, Machine, Protocol, Scenario, Shape};

use crate::support::survey::{all_of, all_reach};

pub fn scenarios() -> Vec<Scenario> {
    vec![
        Scenario::new(pod_reaches_every_backend).only(Shape::serves_neighbours),
        Scenario::new(host_reaches_every_backend),
        Scenario::new(outside_reaches_every_backend),
        Scenario::new(pod_keeps_its_address).only(Shape::serves_neighbours),
        Scenario::new(dual_stack_service_answers_in_both).in_one_family(),
        Scenario::new(bulk_data_arrives_intact).only(Shape::serves_neighbours),
    ]
}

fn pod_reaches_every_backend(lab: &Lab) -> Result<()> {
    let client = lab.add_pod("client", 0)?;
    reaches_every_backend(lab, &client)
}

fn host_reaches_every_backend(lab: &Lab) -> Result<()> {
    reaches_every_backend(lab, lab.node(0))
}

fn outside_reaches_every_backend(lab: &Lab) -> Result<()> {
    reaches_every_backend(lab, &lab.outside_client)
}

fn reaches_every_backend(lab: &Lab, client: &Machine) -> Result<()> {
    let (near, far) = (lab.add_pod("near", 0)?, lab.add_pod("far", 1)?);
    let backends: [(_, &Machine); _] = [
        ("pod-on-node-0", &near),
        ("pod-on-node-1", &far),
        ("the-client-itself", client),
        ("host-network-on-node-0", lab.node(0)),
        ("host-network-on-node-1", lab.node(1)),
        ("outside-the-cluster", &lab.outside_server),
    ];
    let cases = backends.map(|(name, at)| (lab.service(name).exposed().backends(&[at]), at));
    cases
        .iter()
        .try_for_each(|(service, _)| lab.apply(service))?;
    lab.settle()?;

    all_of(&cases, |(service, backend)| {
        all_reach(lab, &[client], service, backend)
    })
}

fn pod_keeps_its_address(lab: &Lab) -> Result<()> {
    let clients = [lab.add_pod("neighbour", 0)?, lab.add_pod("stranger", 1)?];
    let backend = lab.add_pod("backend", 0)?;
    let web = lab.publish(lab.service("web").backends(&[&backend]))?;

    for client in &clients {
        for protocol in Protocol::BOTH {
            let seen = client.ask(protocol, web.cluster_ip())?.peer.ip();
            ensure!(
                seen == client.address(lab.family),
                "{} was seen as {seen}",
                client.name()
            );
        }
    }
    Ok(())
}

fn dual_stack_service_answers_in_both(lab: &Lab) -> Result<()> {
    let (client, backend) = (lab.add_pod("client", 0)?, lab.add_pod("backend", 1)?);
    let web = lab
        .service("web")
        .dual_stack()
        .exposed()
        .backends(&[&backend]);
    lab.apply(&web)?;

    for family in Family::BOTH {
        lab.settle_in(family)?;
        for frontend in Frontend::ALL {
            client.reaches(web.at_in(frontend, family), &backend)?;
        }
    }
    Ok(())
}

/// Enough for segmentation offload and a full window to come into play.
const BULK: usize = 4 << 20;

fn bulk_data_arrives_intact(lab: &Lab) -> Result<()> {
    let (near, far) = (lab.add_pod("near", 0)?, lab.add_pod("far", 1)?);
    let backend = lab.add_pod("backend", 0)?;
    let web = lab.publish(lab.service("web").exposed().backends(&[&backend]))?;

    let paths: [(&Machine, _); _] = [
        (&near, Frontend::ClusterIp),
        (&far, Frontend::ClusterIp),
        (lab.node(0), Frontend::ClusterIp),
        (lab.node(1), Frontend::ClusterIp),
        (&lab.outside_client, Frontend::NodePort(0)),
        (&lab.outside_client, Frontend::NodePort(1)),
    ];
    all_of(&paths, |&(client, frontend)| {
        let transfer = || {
            let mut connection = client.connect(web.at(frontend))?;
            connection.upload(BULK)?.answered_by(&backend)?;
            connection.download(BULK)?.answered_by(&backend).map(drop)
        };
        transfer().with_context(|| format!("{client} → {frontend:?}"))
    })
}
