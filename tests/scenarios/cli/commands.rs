//! The commands that question a node, and the manual's examples of them.

pub mod explain;
mod flows;
mod on_call;
mod preflight;
mod shadow;
mod trace;

use std::process::Command;

use anyhow::{Context as _, Result, ensure};
use lab::{Lab, Outcome, Protocol, Scenario, Shape, eventually, sluice_binary};
use proxy_common::counter::Counter;
use serde_json::json;

use crate::support::shell::{Running, has, run};

pub fn scenarios() -> Vec<Scenario> {
    let on_manifests = [
        Scenario::new(explain::explanations_give_the_reason_for_each_refusal_and_exclusion),
        Scenario::new(explain::explanations_follow_affinity).in_one_family(),
        Scenario::new(top_counts_each_flow_and_packet_once),
        Scenario::new(commands_cover_both_paths_with_no_agent).in_one_family(),
        Scenario::new(flows::flows_show_direct_ones_on_request_and_idle_times).in_one_family(),
        Scenario::new(colour_shows_only_on_a_terminal).in_one_family(),
        Scenario::new(commands_of_the_manual_work).in_one_family(),
        Scenario::new(preflight::preflight_warns_and_fails_for_the_right_things)
            .in_one_family()
            .spoils_cluster(),
    ];
    let others = [
        Scenario::new(trace_follows_flows_and_drops)
            .on_manifests()
            .only(Shape::is_each_fast_path),
        Scenario::new(top_counts_by_service)
            .on_manifests()
            .only(Shape::is_each_fast_path)
            .in_one_family(),
        Scenario::new(explain::explanations_agree_with_real_flows)
            .on_manifests()
            .only(Shape::is_each_fast_path),
        Scenario::new(preflight::preflight_rehearses_on_a_node_without_sluice)
            .on_manifests()
            .only(Shape::is_default)
            .in_one_family()
            .long(),
        Scenario::new(preflight::preflight_knows_cluster_ips_from_a_running_kube_proxy)
            .only(Shape::is_default)
            .in_one_family()
            .spoils_cluster()
            .long(),
    ];
    let on_manifests = on_manifests.map(|it| it.on_manifests().only(Shape::is_default));
    [
        &on_manifests[..],
        &others,
        &on_call::scenarios(),
        &shadow::scenarios(),
        &trace::scenarios(),
    ]
    .concat()
}

fn trace_follows_flows_and_drops(lab: &Lab) -> Result<()> {
    let (client, backend) = (lab.add_pod("client", 0)?, lab.add_pod("backend", 0)?);
    let [web, other] = ["web", "other"].map(|name| lab.service(name).backends(&[&backend]));
    lab.apply(&other)?;
    let web = lab.publish(web)?;
    let vip = web.cluster_ip();

    explain::await_surveyed(lab, [&client, &backend], vip)?;

    let mut trace = Running::start(lab, "sluice trace --service web --count 7 -o json")?;
    trace.await_listening()?;
    (run(lab, "sluice trace")?.exits(2)?).says("another `sluice trace`")?;
    client.reaches(other.cluster_ip(), &backend)?;
    let mut connection = client.connect(vip)?;
    let source = connection.local_address()?;
    connection.ask()?.answer()?;
    connection.close()?;
    let socket = client.udp(lab.family)?;
    socket.ask(vip)?.answer()?;
    lab.publish(web.backends(&[]))?;
    eventually("the flow has left its backend", || {
        socket.ask(vip)?.is(&Outcome::Refused)
    })?;

    let of_tcp = |event| {
        json!({
            "event": event, "service": "default/web", "protocol": "TCP", "source": source,
            "destination": vip, "backend": backend.endpoint(lab.family),
        })
    };
    let of_udp = |event| json!({ "event": event, "portName": "udp" });
    let expected = [
        &["opened", "answered", "closed"].map(of_tcp)[..],
        &["opened", "answered", "healed"].map(of_udp),
        &[json!({ "event": "refused", "reason": "no_endpoints", "backend": null })],
    ];
    let events = trace.end_amid(|| Ok(()))?.exits(0)?.json_lines()?;
    has(&events.into(), &expected.concat().into())
}

fn commands_cover_both_paths_with_no_agent(lab: &Lab) -> Result<()> {
    let (node, client, backend) = (
        lab.node(0),
        lab.add_pod("client", 0)?,
        lab.add_pod("backend", 0)?,
    );
    let vip = lab
        .publish(lab.service("web").backends(&[&backend]))?
        .cluster_ip();
    explain::await_surveyed(lab, [&client, &backend], vip)?;
    let mut fast = client.connect(vip)?;
    flows::await_path(lab, &mut fast, "shortcut")?;
    node.agent.kill()?;

    // The host's flows take the kernel path.
    let mut trace = Running::start(lab, "sluice trace --service web --count 2 -o json")?;
    trace.await_listening()?;
    let mut slow = node.connect(vip)?;
    slow.ask()?.answer()?;
    let events = trace.end_amid(|| Ok(()))?.exits(0)?.json_lines()?;
    has(
        &events.into(),
        &json!([{ "event": "opened" }, { "event": "answered" }]),
    )?;
    flows::await_path(lab, &mut slow, "netfilter")?;
    let backends = node.sluice_json("backends --service web --protocol tcp")?;
    has(&backends, &json!([{ "flows": 2 }]))?;
    for connection in [&mut fast, &mut slow] {
        eventually("top counts its packets", || {
            let top = Running::start(lab, "sluice top --interval 1 --count 1 -o json")?;
            let frame = top
                .end_amid(|| connection.ask()?.answer().map(drop))?
                .exits(0)?
                .json()?;
            let row = &frame["services"][0];
            ensure!(
                row["live"] == 2 && row["packets"].as_u64() > Some(0),
                "{frame:#}"
            );
            Ok(())
        })?;
    }
    Ok(())
}

fn top_counts_by_service(lab: &Lab) -> Result<()> {
    let (client, backend) = (lab.add_pod("client", 0)?, lab.add_pod("backend", 0)?);
    let [web, idle] = ["web", "idle"].map(|name| lab.service(name).backends(&[&backend]));
    lab.apply(&web)?;
    lab.apply(&idle)?;
    let empty = lab.publish(lab.service("empty"))?;
    let vip = web.cluster_ip();
    let (mut busy, _quiet) = (client.connect(vip)?, client.connect(vip)?);

    flows::await_path(
        lab,
        &mut busy,
        if flows::has_fast_path(lab)? {
            "shortcut"
        } else {
            "netfilter"
        },
    )?;

    // `top` reads its counts one after the other, so one that is held up between them disagrees.
    eventually("the counts agree", || {
        let (top, mut rounds) = (
            Running::start(lab, "sluice top --interval 1 --count 1 -o json")?,
            0,
        );
        let ended = top.end_amid(|| {
            rounds += 1;
            busy.ask()?.answer()?;
            (client.dial(Protocol::Udp, empty.cluster_ip())?).is(&Outcome::Refused)
        })?;
        let frame = ended.exits(0)?.json()?;
        let row = |name: &str| {
            let mut rows = frame["services"].as_array().into_iter().flatten();
            rows.find(|row| row["service"] == name)
        };
        let (served, refused) = (row("default/web"), row("default/empty"));
        let (served, refused) = served.zip(refused).with_context(|| format!("{frame:#}"))?;
        has(served, &json!({ "live": 2, "opened": 0, "drops": 0 }))?;
        has(refused, &json!({ "live": 0, "packets": 0 }))?;
        let [packets, bytes, drops] = [&served["packets"], &served["bytes"], &refused["drops"]]
            .map(|count| count.as_u64().unwrap_or(0));
        // Each round has a request and an answer, which may each draw an acknowledgment.
        ensure!(
            (1..=rounds).contains(&drops)
                && (2 * drops - 2..=4 * drops + 4).contains(&packets)
                && (40 * packets..100 * packets).contains(&bytes)
                && row("default/idle").is_none(),
            "after {rounds} rounds: {frame:#}"
        );
        Ok(())
    })
}

fn top_counts_each_flow_and_packet_once(lab: &Lab) -> Result<()> {
    let node = lab.node(0);
    let (client, backend) = (lab.add_pod("client", 0)?, lab.add_pod("backend", 0)?);
    let vip = lab
        .publish(lab.service("web").backends(&[&backend]))?
        .cluster_ip();
    let has_table = || anyhow::Ok(node.run("nft list ruleset")?.contains("sluice-top"));

    let mut top = Running::start(
        lab,
        "sluice top --service web --interval 1 --count 50 -o json",
    )?;
    // Counting has begun by the first frame.
    let mut frames = top.json_frames()?;
    frames.next().context("no frame")??;
    ensure!(has_table()?);
    for _ in 0..3 {
        client.ask(Protocol::Udp, vip)?;
        node.ask(Protocol::Udp, vip)?;
    }
    let (mut sums, mut has_settled) = ([0; 2], false);
    for frame in frames {
        let frame = frame?;
        let gains =
            ["opened", "packets"].map(|key| frame["services"][0][key].as_u64().unwrap_or(0));
        has_settled = sums[0] >= 6 && gains == [0; 2];
        if has_settled {
            break;
        }
        sums = [sums[0] + gains[0], sums[1] + gains[1]];
    }
    ensure!(
        has_settled && sums == [6, 12],
        "flows and packets: {sums:?}"
    );
    drop(top);
    eventually("the table has gone with its process", || {
        ensure!(!has_table()?);
        Ok(())
    })
}

fn colour_shows_only_on_a_terminal(lab: &Lab) -> Result<()> {
    let on_terminal = |prefix: &str| format!("script -qec '{prefix} sluice status' /dev/null");
    for (line, has_colour) in [
        ("sluice status".to_owned(), false),
        (on_terminal("NO_COLOR="), true),
        (on_terminal("NO_COLOR=1"), false),
    ] {
        let printed = run(lab, &line)?.exits(0)?.out;
        ensure!(printed.contains('\x1b') == has_colour, "{line}: {printed}");
    }
    let complete = format!(
        "bash -c '. <({} completions bash); COMP_WORDS=(sluice exp); COMP_CWORD=1; \
         _sluice sluice exp sluice; echo $COMPREPLY'",
        sluice_binary()?.display()
    );
    let completed = lab
        .node(0)
        .output(Command::new("sh").args(["-c", &complete]), "")?;
    ensure!(completed.trim() == "explain", "{completed}");
    Ok(())
}

fn commands_of_the_manual_work(lab: &Lab) -> Result<()> {
    const CLI: &str = include_str!("../../../docs/cli.md");
    const TROUBLESHOOTING: &str = include_str!("../../../docs/troubleshooting.md");

    let (client, backend) = (lab.add_pod("client", 0)?, lab.add_pod("backend", 0)?);
    let web = lab.service("web").backends(&[&backend]);
    lab.apply(&web)?;
    let empty = lab.publish(lab.service("empty"))?;
    explain::await_program(lab)?;

    let blocks = [CLI, TROUBLESHOOTING].map(|page| page.split("```sh\n").skip(1));
    let blocks = blocks.into_iter().flatten();
    let lines: Vec<_> = blocks
        .flat_map(|block| block.lines().take_while(|line| *line != "```"))
        .collect();
    ensure!(lines.len() > 10, "{lines:?}");
    for line in lines {
        let line = line
            .replace("10.244.1.7", &client.address(lab.family).to_string())
            .replace("10.96.7.7", &web.cluster_ip().ip().to_string());
        let ended = Running::start(lab, &line)?.end_amid(|| {
            if line.starts_with("sluice trace") {
                client.ask(Protocol::Udp, web.cluster_ip())?;
                let _ = client.dial(Protocol::Udp, empty.cluster_ip())?;
            }
            Ok(())
        });
        ended.and_then(|it| it.exits(0)).context(line)?;
    }
    for name in Counter::ALL.iter().map(|counter| counter.name()) {
        let is_explained = TROUBLESHOOTING.contains(&format!("`{name}`"));
        ensure!(is_explained, "the manual lacks the counter {name}");
    }
    Ok(())
}
