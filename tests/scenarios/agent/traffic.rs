//! The metrics that count traffic: the node's by path, and each Service's.

use std::time::{Duration, SystemTime};

use anyhow::{Result, ensure};
use lab::{
    Lab, Network, Outcome, Pod, Protocol, Proxy, Scenario, Shape, TARGET_PORT, eventually, within,
};

use crate::support::operator::{metric, scrape};

/// The agent reads the counts every two seconds, and less often when that is slow.
const PATIENCE: Duration = Duration::from_secs(70);

pub fn scenarios() -> Vec<Scenario> {
    vec![
        Scenario::new(the_node_counts_packets_and_flows_by_path)
            .only(Shape::is_each_fast_path)
            .everyday_on(Shape::is_default),
        Scenario::new(services_are_counted_when_asked_for)
            .only(Shape::is_sluice)
            .everyday_on(|shape| {
                shape.network == Network::Routed && shape.proxy == Proxy::SLUICE_ALL
            }),
    ]
}

fn the_node_counts_packets_and_flows_by_path(lab: &Lab) -> Result<()> {
    let by_path = |name: &str| {
        let of = |path| metric(lab, &format!(r#"sluice_{name}_total{{path="{path}"}}"#));
        anyhow::Ok([of("fast")?, of("kernel")?])
    };
    let (client, backend) = (lab.add_pod("client", 0)?, lab.add_pod("backend", 1)?);
    let web = lab.publish(lab.service("web").backends(&[&backend]))?;
    let (packets, flows) = (by_path("forwarded_packets")?, by_path("flows_opened")?);

    let mut connection = client.connect(web.cluster_ip())?;
    let opened = by_path("flows_opened")?;
    ensure!(
        (opened[0] + opened[1] - flows[0] - flows[1] - 1.0).abs() < 0.5,
        "{flows:?}, {opened:?}"
    );
    ensure!(
        !lab.shape.keeps_netfilter() || lab.shape.proxy == Proxy::SLUICE || opened[1] > flows[1]
    );

    let busy = usize::from(lab.shape.proxy == Proxy::SLUICE_OFF);
    eventually(
        "most of the packets have taken the path that is due",
        || {
            (0..50).try_for_each(|_| connection.ask()?.answer().map(drop))?;
            let now = by_path("forwarded_packets")?;
            let gains = [now[0] - packets[0], now[1] - packets[1]];
            ensure!(
                gains[busy] >= 100.0 && gains[busy] > gains[1 - busy],
                "{gains:?}"
            );
            Ok(())
        },
    )?;

    let version = lab.node(0).sluice("--version")?;
    let version = version.trim().trim_start_matches("sluice ");
    ensure!(metric(lab, &format!(r#"sluice_build_info{{version="{version}"}}"#))? > 0.0);
    let agent = &lab.node(0).agent;
    agent.stop()?;
    let stopped = SystemTime::UNIX_EPOCH.elapsed()?.as_secs_f64();
    agent.start()?;
    let started = metric(lab, "process_start_time_seconds")?;
    // Both the boot time and the agent's age are rounded down.
    let possible = stopped - 3.0..=SystemTime::UNIX_EPOCH.elapsed()?.as_secs_f64();
    ensure!(
        possible.contains(&started),
        "{started} is not in {possible:?}"
    );

    ensure!(
        !scrape(lab)?.contains("sluice_service_"),
        "Services are counted unasked"
    );
    ensure!(!has_counting_table(lab)?);
    Ok(())
}

fn has_counting_table(lab: &Lab) -> Result<bool> {
    Ok(lab
        .node(0)
        .run("nft list tables")?
        .contains("sluice-metrics"))
}

/// Waits until the series of a Service that have `label` add up to something within `range`.
fn await_sum(lab: &Lab, name: &str, service: &str, label: &str, range: [u64; 2]) -> Result<()> {
    let start = format!(r#"sluice_service_{name}_total{{service_name="{service}""#);
    within(
        PATIENCE,
        &format!("{start} {label} is in {range:?}"),
        || {
            std::thread::sleep(Duration::from_millis(20));
            let text = scrape(lab)?;
            let lines = text
                .lines()
                .filter(|line| line.starts_with(&start) && line.contains(label));
            let counts = lines.filter_map(|line| line.rsplit(' ').next()?.parse::<u64>().ok());
            let sum = counts.reduce(|sum, count| sum + count);
            ensure!(
                sum.is_some_and(|sum| (range[0]..=range[1]).contains(&sum)),
                "it is {sum:?}"
            );
            Ok(())
        },
    )
}

fn services_are_counted_when_asked_for(lab: &Lab) -> Result<()> {
    const UPLOAD: u64 = 1 << 20;

    let (client, backend) = (lab.add_pod("client", 0)?, lab.add_pod("backend", 1)?);
    let faulty = |name, fate: &str| {
        let pod: Pod = lab.add_pod(name, 1)?;
        let iptables = lab.family.iptables();
        pod.run(&format!(
            "{iptables} -I INPUT -p tcp --dport {TARGET_PORT} -j {fate}"
        ))?;
        anyhow::Ok(pod)
    };
    let (closed_pod, silent_pod) = (
        faulty("closed", "REJECT --reject-with tcp-reset")?,
        faulty("silent", "DROP")?,
    );
    let [web, late] = ["web", "late"].map(|name| lab.service(name).backends(&[&backend]));
    let closed = lab.service("closed").backends(&[&closed_pod]);
    let (silent, empty) = (
        lab.service("silent").backends(&[&silent_pod]),
        lab.service("empty"),
    );
    for service in [&web, &late, &closed, &silent, &empty] {
        lab.apply(service)?;
    }
    lab.settle()?;
    let (node, agent) = (lab.node(0), &lab.node(0).agent);
    agent.stop()?;
    agent.start_with(&["--service-metrics=4"])?;
    eventually("the agent counts", || {
        ensure!(has_counting_table(lab)?);
        Ok(())
    })?;

    // The host's flows always take the kernel path, and a pod's may not.
    for from in [&*client, &**node] {
        from.connect(web.cluster_ip())?
            .upload(UPLOAD.try_into()?)?
            .answer()?;
        for service in [&closed, &closed, &empty] {
            from.dial(Protocol::Tcp, service.cluster_ip())?
                .is(&Outcome::Refused)?;
        }
        ensure!(
            from.glance(Protocol::Tcp, silent.cluster_ip())?
                .answer()
                .is_err()
        );
    }
    await_sum(lab, "flows", "default/web", "", [2, 2])?;
    ensure!(
        metric(
            lab,
            r#"sluice_service_flows_total{service_name="default/web",path="kernel"}"#
        )? > 0.0
    );
    await_sum(lab, "bytes", "default/web", "", [2 * UPLOAD, 4 * UPLOAD])?;
    await_sum(lab, "packets", "default/web", "", [10, UPLOAD])?;
    await_sum(lab, "failed_connects", "default/empty", "rejected", [2, 2])?;
    await_sum(lab, "failed_connects", "default/closed", "refused", [4, 4])?;
    await_sum(lab, "flows", "default/silent", "", [2, 2])?;

    client.reaches(late.cluster_ip(), &backend)?;
    await_sum(lab, "flows", "other", "", [2, 2])?;
    ensure!(
        !scrape(lab)?.contains("default/late"),
        "a fifth Service has series"
    );
    await_sum(
        lab,
        "failed_connects",
        "default/silent",
        "unanswered",
        [2, 2],
    )?;
    for (service, failed) in [
        ("default/web", 0),
        ("default/closed", 4),
        ("default/empty", 2),
    ] {
        await_sum(lab, "failed_connects", service, "", [failed, failed])?;
    }

    agent.stop()?;
    ensure!(!has_counting_table(lab)?, "the table outlives the agent");
    Ok(())
}
