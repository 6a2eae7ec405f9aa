//! Small samples of the rules that CNIs and Docker write. Each file has every kind of match and
//! target that its program puts in the way of a forwarded packet, in that program's order.

use std::{fs, time::Duration};

use super::*;

const CALICO: &str = include_str!("calico.rules");
const CALICO_NFT: &str = include_str!("calico.nft");
const KUBE_ROUTER: &str = include_str!("kube-router.rules");
const FLANNEL: &str = include_str!("flannel.rules");
const AWS: &str = include_str!("aws.rules");
const DOCKER: &str = include_str!("docker.rules");

const SETS: &str = "ipset create pods hash:net; ipset create named-ports hash:ip,port";
const AWS_ROUTING: &str = "ip rule add priority 512 to 10.0.1.5 table main
    ip rule add priority 1024 fwmark 0x80/0x80 table main
    ip rule add priority 1536 from 10.0.1.5 table 2";

/// Turns on the lines that start with `# option: `.
fn with(option: &str, rules: &str) -> String {
    rules.replace(&format!("# {option}: "), "")
}

#[test]
fn neighbours_keep_verdicts_from_being_reused_only_with_need() {
    let in_iptables = [
        // Replies to the VXLAN port would go untracked.
        (CALICO.to_owned(), Ok(4789)),
        (with("flow logs", CALICO), Err("logs flows")),
        (with("connection limit", CALICO), Err("a count")),
        (with("host endpoint", CALICO), Err("the source port")),
        (KUBE_ROUTER.to_owned(), Ok(0)),
        (with("k3s", KUBE_ROUTER), Err("chain KUBE-NWPLCY-WEB")),
        (FLANNEL.to_owned(), Ok(0)),
        (AWS.to_owned(), Ok(0)),
        (DOCKER.to_owned(), Ok(8080)),
    ];
    let in_both = in_iptables.iter().flat_map(|(rules, expected)| {
        ["nft", "legacy"].map(|back_end| {
            let restore = format!("iptables-{back_end}-restore --wait <<'END'\n{rules}END");
            (format!("{SETS}\n{AWS_ROUTING}\n{restore}"), *expected)
        })
    });
    let in_nftables = [
        (CALICO_NFT.to_owned(), Ok(4789)),
        (with("flow logs", CALICO_NFT), Err("logs flows")),
    ];
    let in_nftables =
        in_nftables.map(|(rules, expected)| (format!("nft -f - <<'END'\n{rules}END"), expected));
    let all = in_both.chain(in_nftables);
    assert_none(all.filter_map(|(script, expected)| isolated(|| check(&script, expected))));
}

#[test]
#[ignore = "loads 50,000 rules"]
fn many_rules_are_read_seldom_and_glanced_at_cheaply() {
    let load = |program: &str| {
        let pod = |n| {
            let rule = |port| {
                format!("-A pod{n} -p tcp --dport {port} -m comment --comment a -j ACCEPT\n")
            };
            format!(":pod{n} -\n-A FORWARD -o veth{n} -j pod{n}\n")
                + &(1..10).map(rule).collect::<String>()
        };
        let (file, pods) = (tempfile::NamedTempFile::new().unwrap(), (0..5000).map(pod));
        fs::write(
            &file,
            format!("*filter\n{}COMMIT\n", pods.collect::<String>()),
        )
        .unwrap();
        run(&format!(
            "{program}-restore --wait {}",
            file.path().display()
        ));
        Watcher::open().unwrap()
    };
    isolated(|| {
        let mut watcher = load("iptables-nft");
        let (legacy, start) = (watcher.glance().1, cpu_time());
        assert!(watcher.read_if_due(legacy));
        let reading = cpu_time().saturating_sub(start);
        assert_eq!(watcher.finding.take(), Some(Ok(9)));
        let legacy = watcher.glance().1;
        let glance = cpu_time().saturating_sub(start + reading);
        println!("a reading took {reading:?}, and a glance {glance:?}");
        assert!(glance < Duration::from_millis(5));
        assert!(!watcher.read_if_due(legacy), "it took no rest");
    });
    isolated(|| {
        let mut watcher = load("iptables-legacy");
        watcher.glance();
        assert!(
            watcher
                .news()
                .unwrap()
                .unwrap_err()
                .contains("more than 8 MiB")
        );
    });
}
