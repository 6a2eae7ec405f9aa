//! A promoted flow stays conntrack's: netfilter goes on being asked, and a flush has its usual effect.

use std::{thread, time::Duration};

use anyhow::{Result, ensure};
use lab::{Frontend, Lab, Protocol, Scenario, Shape, eventually};

use super::meter::{Meter, Talk};

pub fn scenarios() -> Vec<Scenario> {
    vec![
        Scenario::new(probe_asks_netfilter_and_reaches_nobody).only(Shape::is_default),
        Scenario::new(promoted_flows_recover_from_a_flush_of_conntrack)
            .only(Shape::is_default)
            .in_one_family(),
        Scenario::new(long_answer_after_a_flush_breaks_no_connection).only(Shape::is_default),
        Scenario::new(backends_probe_after_a_flush_breaks_no_connection)
            .only(Shape::is_default)
            .in_one_family(),
    ]
}

fn probe_asks_netfilter_and_reaches_nobody(lab: &Lab) -> Result<()> {
    let (node, pod, backend) = (
        lab.node(0),
        lab.add_pod("client", 0)?,
        lab.add_pod("backend", 0)?,
    );
    let web = lab.publish(lab.service("web").backends(&[&backend]))?;
    let address = backend.address(lab.family);
    let both = Meter::on(lab, node, &backend)?;
    let mut talk = Talk::open(lab, &pod, Protocol::Tcp, web.cluster_ip())?;
    both.sees_little_of(&mut talk)?;
    drop(both);

    // A probe is outside the window, so a pod's own conntrack calls it invalid.
    let strays = [&pod, &backend]
        .map(|pod| Meter::at_input(lab, pod, "-p tcp -m conntrack --ctstate INVALID"));
    let strays = strays.into_iter().collect::<Result<Vec<_>>>()?;
    let requests = Meter::matching(lab, node, &[format!("-d {address}")])?;
    eventually("netfilter has been asked again", || {
        talk.measure(|| Ok(0))?;
        ensure!(requests.read()? > 0, "it has seen nothing");
        Ok(())
    })?;
    talk.measure(|| Ok(0))?;
    for meter in strays {
        ensure!(meter.read()? == 0, "a probe has got through");
    }
    Ok(())
}

/// As under kube-proxy, a client's next packet makes a new entry, and no answer is lost.
fn promoted_flows_recover_from_a_flush_of_conntrack(lab: &Lab) -> Result<()> {
    let (node, pod, backend) = (
        lab.node(0),
        lab.add_pod("client", 0)?,
        lab.add_pod("backend", 1)?,
    );
    let web = lab.publish(lab.service("web").exposed().backends(&[&backend]))?;
    let meter = Meter::on(lab, node, &backend)?;
    let mut talks = [
        Talk::open(lab, &pod, Protocol::Tcp, web.cluster_ip())?,
        Talk::open(lab, &pod, Protocol::Udp, web.cluster_ip())?,
        Talk::open(
            lab,
            &lab.outside_client,
            Protocol::Udp,
            web.at(Frontend::NodePort(0)),
        )?,
    ];
    talks
        .iter_mut()
        .try_for_each(|talk| meter.sees_little_of(talk))?;
    node.run("conntrack -F")?;
    eventually("conntrack has the flows again", || {
        for talk in &mut talks {
            talk.ask()?.answer()?;
        }
        let entries = node.run(&format!(
            "conntrack -L --dst-nat -r {}",
            backend.address(lab.family)
        ))?;
        ensure!(entries.lines().count() == talks.len(), "it has {entries}");
        Ok(())
    })?;
    talks
        .iter_mut()
        .try_for_each(|talk| meter.sees_little_of(talk))
}

/// More than an entry serves before netfilter has passed as much, and less than a segment holds.
const LONG: usize = 1000;

/// The request takes the fast path, so the answer is the first that conntrack sees of the flow.
fn long_answer_after_a_flush_breaks_no_connection(lab: &Lab) -> Result<()> {
    let (pod, backend) = (lab.add_pod("client", 0)?, lab.add_pod("backend", 1)?);
    let web = lab.publish(lab.service("web").backends(&[&backend]))?;
    let meter = Meter::on(lab, lab.node(0), &backend)?;
    let mut talk = Talk::open(lab, &pod, Protocol::Tcp, web.cluster_ip())?;
    meter.sees_little_of(&mut talk)?;
    lab.node(0).run("conntrack -F")?;
    talk.connection()?.download(LONG)?.answer()?;
    talk.ask()?.answer().map(drop)
}

/// Netfilter has just passed the client's direction, so it is the backend's turn to ask.
fn backends_probe_after_a_flush_breaks_no_connection(lab: &Lab) -> Result<()> {
    let (pod, backend) = (lab.add_pod("client", 0)?, lab.add_pod("backend", 1)?);
    let web = lab.publish(lab.service("web").backends(&[&backend]))?;
    let meter = Meter::on(lab, lab.node(0), &backend)?;
    let mut talk = Talk::open(lab, &pod, Protocol::Tcp, web.cluster_ip())?;
    meter.sees_little_of(&mut talk)?;
    talk.connection()?.upload(LONG)?.answer()?;
    meter.sees_little_of(&mut talk)?;
    // No probe follows a promotion sooner.
    thread::sleep(Duration::from_millis(300));
    lab.node(0).run("conntrack -F")?;
    talk.measure(|| Ok(0)).map(drop)
}
