//! No datagram overtakes another when its flow changes paths.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use lab::{Lab, Network, Proxy, Scenario, eventually, stretched};
use nix::{
    sched::{CpuSet, sched_getaffinity, sched_setaffinity},
    unistd::Pid,
};

use crate::support::echo::{self, Echo};

const BURST: u8 = 40;
/// The number of a burst's first datagram.
const FIRST: u8 = 200;

pub fn scenarios() -> Vec<Scenario> {
    vec![
        Scenario::new(burst_stays_in_order_under_rps)
            .only(|shape| {
                [Proxy::SLUICE, Proxy::SLUICE_ALL].contains(&shape.proxy)
                    && matches!(
                        shape.network,
                        Network::Routed | Network::Bridge { netfilter: true }
                    )
            })
            .in_one_family(),
    ]
}

/// With RPS on the backend's device, what takes the veth's queue waits for another CPU.
fn burst_stays_in_order_under_rps(lab: &Lab) -> Result<()> {
    let (node, pod, backend) = (
        lab.node(0),
        lab.add_pod("client", 0)?,
        lab.add_pod("backend", 0)?,
    );
    let web = lab.service("echo").backends(&[&backend]);
    let (echo, to) = (Echo::behind(lab, &web, &backend)?, web.cluster_ip());
    echo.0
        .set_read_timeout(Some(stretched(Duration::from_secs(2))))?;

    let this_thread = Pid::from_raw(0);
    let allowed = sched_getaffinity(this_thread)?;
    let mut cores = (0..64).filter(|&core| allowed.is_set(core).unwrap_or(false));
    let (sender, receiver) = cores
        .next()
        .zip(cores.next())
        .context("this test needs two CPUs")?;
    backend.enter(|| {
        Ok(std::fs::write(
            "/sys/class/net/eth0/queues/rx-0/rps_cpus",
            format!("{:x}", 1_u64 << receiver),
        )?)
    })?;

    // That CPU takes a tenth of a millisecond or so over a burst's first datagram.
    let [outer, inner, work] = ["jump inner; ", "jump work; ", "counter; "].map(|it| it.repeat(20));
    backend.run(&format!(
        "nft table inet slow {{ chain work {{ {work} }}; chain inner {{ {inner} }}; chain outer {{ {outer} }};
         chain input {{ type filter hook input priority 0; udp length 9 @th,64,8 {FIRST} jump outer; }}; }}"
    ))?;

    pod.enter(|| {
        let mut core = CpuSet::new();
        core.set(sender)?;
        sched_setaffinity(this_thread, &core)?;
        let burst = |client: &std::net::UdpSocket| {
            (FIRST..FIRST + BURST)
                .try_for_each(|number| client.send_to(&[number], to).map(drop))?;
            let mut order = Vec::new();
            for _ in 0..BURST {
                let mut number = [0];
                echo.0.recv(&mut number)?;
                order.extend(number);
            }
            ensure!(order.is_sorted(), "they came as {order:?}");
            Ok(())
        };
        // New flows, and then one that goes from the kernel path to the fast path and back.
        for _ in 0..10 {
            burst(&echo::client(lab, &pod)?)?;
        }
        let (client, before) = (echo::client(lab, &pod)?, node.counter("shortcut_tc")?);
        eventually("the flow is on the fast path", || {
            (0..100).try_for_each(|_| echo.trip(&client, to, 1).map(drop))?;
            ensure!(node.counter("shortcut_tc")? > before + 100, "it is not");
            Ok(())
        })?;
        echo::be_patient(&[&client])?;
        for round in 0..20 {
            // That has netfilter see the burst's first datagram.
            if round % 2 == 0 {
                lab.settle()?;
            }
            (0..round).try_for_each(|_| echo.trip(&client, to, 1).map(drop))?;
            burst(&client)?;
        }
        Ok(())
    })
}
