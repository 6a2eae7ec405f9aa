use std::fmt::Write as _;

use serde_json::{Value, json};
use tempfile::TempDir;

use super::*;

const WEB: &str = include_str!("../../../../../tests/samples/web.yaml");

struct Folder(TempDir, Files);

impl Folder {
    fn new() -> Self {
        Self(tempfile::tempdir().unwrap(), Files::default())
    }

    /// Saves a file as editors do, and returns what the folder then holds.
    fn save(&mut self, name: &str, content: impl AsRef<[u8]>) -> Objects {
        let draft = self.0.path().join(".draft");
        fs::write(&draft, content).unwrap();
        fs::rename(draft, self.0.path().join(name)).unwrap();
        self.1.reload(self.0.path(), &mut drop).unwrap();
        self.1.merged(&mut drop)
    }
}

fn clean() -> Objects {
    let objects = Folder::new().save("web.yaml", WEB);
    assert_eq!((objects.services.len(), objects.slices.len()), (1, 1));
    objects
}

#[test]
fn the_way_manifests_were_saved_makes_no_difference() {
    let items: Vec<_> = document::parse(WEB)
        .unwrap()
        .iter()
        .map(Document::to_value)
        .collect();
    let mut from_kubectl = items.clone();
    for item in &mut from_kubectl {
        item["metadata"]["namespace"] = "default".into();
        item["metadata"]["creationTimestamp"] = Value::Null;
        item["metadata"]["annotations"] =
            json!({ "kubectl.kubernetes.io/last-applied-configuration": "{}\n" });
        item["metadata"]["managedFields"] = json!([{ "fieldsV1": { "f:spec": { ".": {} } } }]);
        item["status"] = json!({ "loadBalancer": {} });
    }
    let others = "kind: Deployment\nmetadata: {name: web}\n---\n\
                  apiVersion: serving.knative.dev/v1\nkind: Service\nmetadata: {name: web}\n";
    for saved in [
        format!("\u{feff}{}", WEB.replace('\n', " # so\r\n")),
        format!("---\n---\n{WEB}---\n{others}...\n"),
        json!({ "kind": "List", "items": items }).to_string(),
        serde_saphyr::to_string(&json!({ "kind": "List", "items": from_kubectl })).unwrap(),
    ] {
        assert_eq!(Folder::new().save("web.YML", &saved), clean(), "{saved}");
    }
}

#[test]
fn editors_leftovers_are_not_read() {
    let mut folder = Folder::new();
    folder.save("web.yaml", WEB);
    for name in [
        "web.yaml~",
        ".web.yaml.swp",
        "#web.yaml#",
        ".#web.yaml",
        "web.yaml.bak",
        "._web.yaml",
    ] {
        assert_eq!(
            folder.save(name, WEB.replace("web", "old")),
            clean(),
            "{name}"
        );
    }
}

#[test]
fn a_manifest_that_turns_unreadable_keeps_its_last_good_state() {
    let mut bomb = "l0: &l0 [a]\n".to_owned();
    for n in 1..12 {
        writeln!(bomb, "l{n}: &l{n} [{}]", format!("*l{},", n - 1).repeat(9)).unwrap();
    }
    let mut folder = Folder::new();
    folder.save("web.yaml", WEB);
    for damaged in [
        WEB.replace("[10.244.0.5]", "[10.244.0.5").into_bytes(),
        WEB.replace("port: 80\n", "port: eighty\n").into_bytes(),
        WEB.replace("10.96.0.10", "10.96.0.999").into_bytes(),
        WEB.replace("kind: Service\n", "").into_bytes(),
        WEB.replace("kind: Service", "kind: service").into_bytes(),
        WEB.replace("kind: Service", "kind: Service.").into_bytes(),
        WEB.replace("  name: web\n", "").into_bytes(),
        b"error: the server could not be reached".to_vec(),
        vec![0xc3, 0x28],
        bomb.into_bytes(),
        vec![b'#'; 17 << 20],
    ] {
        let start = String::from_utf8_lossy(&damaged[..damaged.len().min(400)]);
        assert_eq!(folder.save("web.yaml", &damaged), clean(), "{start}");
    }
    assert_eq!(folder.save("web.yaml", "# none\n"), Objects::default());
}

#[test]
fn a_problem_names_its_line_object_and_field() {
    let mut messages = Vec::new();
    for document in document::parse(&WEB.replace("port: 8080", "port: 80800")).unwrap() {
        Objects::default().add(&document, None, &Objects::default(), &mut |message| {
            messages.push(message);
        });
    }
    let expected =
        "line 20: EndpointSlice default/web-1: ports[0].port: 80800 is not a port from 1 to 65535";
    assert_eq!(messages, [expected]);
}

#[test]
fn endpoints_without_slices_are_told_what_to_write() {
    let problem = |folder: &Folder| list(folder.0.path(), "node").err().map(|it| it.to_string());
    let (service, slice) = WEB.split_once("\n---\n").unwrap();
    let mut folder = Folder::new();
    folder.save("web.yaml", service);
    folder.save("old.yaml", "kind: Endpoints\nmetadata: {name: web}\n");
    let told = problem(&folder).unwrap();
    for words in [
        "old.yaml",
        "Endpoints default/web",
        "kubernetes.io/service-name: web",
    ] {
        assert!(told.contains(words), "{told}");
    }
    folder.save("slice.yaml", slice);
    assert_eq!(problem(&folder), None);
}
