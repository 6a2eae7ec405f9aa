use futures::io::BufReader;
use proptest::prelude::*;

use super::*;
use crate::model::{
    Name,
    cluster::Listing,
    service::{Service, ServiceObject},
};

const LIST: &str = r#"{"kind": "ServiceList", "metadata": {"resourceVersion": "77"}, "items": [
  {"metadata": {"name": "a", "labels": {"odd": "]},\"\u00e9"}}, "spec": {"clusterIP": "10.96.0.1"}},
  {"metadata": {"name": "later"}, "spec": {"clusterIP": "10.96.0.2", "internalTrafficPolicy": "New"}},
  {"metadata": {"name": "b"}, "spec": {"clusterIP": "10.96.0.3", "ports": [{"port": 8080}]}, "x": -1.5e3}
]}"#;

fn block_on<T>(future: impl Future<Output = T>) -> T {
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_time()
        .build();
    runtime.unwrap().block_on(future)
}

fn in_chunks(text: &[u8], size: usize) -> Values<BufReader<&[u8]>> {
    Values::new(BufReader::with_capacity(size, text), Duration::MAX)
}

fn objects(list: Update<Service>) -> BTreeMap<Name, Service> {
    match list {
        Update::Listed(all) | Update::ListedBut(all, _) => all,
        Update::Changed(..) => panic!("{list:?} is no list"),
    }
}

fn field(number: u8, parts: &[&[u8]]) -> Vec<u8> {
    let content = parts.concat();
    // A length need not be as short as it can.
    let [high, low] = u16::try_from(content.len() << 1).unwrap().to_be_bytes();
    [&[number << 3 | 2, low >> 1 | 0x80, high], &content[..]].concat()
}

/// The same objects in protobuf, where `later` has a policy that is not known yet.
fn protobuf_list() -> Vec<u8> {
    let service = |name: &[u8], more: &[u8]| {
        let label = field(11, &[&field(1, &[b"odd"]), &field(2, &[b"\xff"])]);
        let spec = field(2, &[&field(3, &[b"10.96.0.1"]), &field(11, &[]), more]);
        field(2, &[&field(1, &[&field(1, &[name]), &label]), &spec])
    };
    let items = [
        field(1, &[&field(2, &[b"77"])]),
        service(b"a", b""),
        service(b"later", &field(11, &[b"New"])),
        service(b"b", &field(1, &[b"\x18\x90\x3f"])),
    ];
    [
        b"k8s\0".to_vec(),
        field(1, &[b"type"]),
        field(2, &[&items.concat()]),
    ]
    .concat()
}

proptest! {
    #![proptest_config(crate::seeded())]

    #[test]
    fn a_list_reads_the_same_in_any_chunks_and_loses_only_what_cannot_be_read(size in 1..400_usize, is_json: bool) {
        let list = if is_json { LIST.into() } else { protobuf_list() };
        let (list, version) = block_on(read_list::<ServiceObject>(in_chunks(&list, size))).unwrap();
        let objects = objects(list);
        prop_assert_eq!(objects.keys().map(|name| &*name.name).collect::<Vec<_>>(), ["a", "b"]);
        prop_assert_eq!(objects[&Name::new("default", "b")].ports[0].number, 8080);
        prop_assert_eq!(version, "77");
    }

    #[test]
    fn damaged_protobuf_gives_no_more_objects_than_it_had(damage: [(prop::sample::Index, u8); 3]) {
        let mut list = protobuf_list();
        for (place, byte) in damage {
            *place.get_mut(&mut list) = byte;
        }
        let read = block_on(read_list::<ServiceObject>(in_chunks(&list, 64)));
        prop_assert!(read.map_or(0, |(list, _)| objects(list).len()) <= 3);
    }
}

#[test]
fn a_service_that_a_new_list_cannot_give_stays_as_it_was() {
    for list in [LIST.into(), protobuf_list()] {
        let known = ["later", "gone"].map(|it| (Name::new("default", it), Service::default()));
        let mut cluster = Listing::complete([
            Change::Services(Update::Listed(known.into())),
            Change::Slices(Update::Listed([].into())),
            Change::Node(Update::Listed([].into())),
            Change::ServiceCidrs(Update::Listed([].into())),
        ])
        .unwrap();
        let (list, _) = block_on(read_list::<ServiceObject>(in_chunks(&list, 64))).unwrap();
        cluster.apply(Change::Services(list), &mut [].into());
        let names: Vec<_> = cluster.service_names().map(|it| &*it.name).collect();
        assert_eq!(names, ["a", "b", "later"]);
    }
}

#[test]
fn a_list_that_breaks_off_anywhere_is_no_list() {
    let protobuf = protobuf_list();
    let lists = [LIST.as_bytes(), &protobuf].into_iter();
    let whole = lists.flat_map(|list| (0..list.len()).map(|length| &list[..length]));
    for text in whole.chain([&br#"{"metadata": {"resourceVersion": "1"}}"#[..], b"<html>"]) {
        let read = block_on(read_list::<ServiceObject>(in_chunks(text, 64)));
        assert!(read.is_err(), "{}", text.escape_ascii());
    }
}

#[test]
fn every_event_moves_the_version_and_a_failure_keeps_its_code() {
    let text = br#"
{"type": "ADDED", "object": {"metadata": {"name": "a", "resourceVersion": "1"}, "spec": {"clusterIP": "10.96.0.1"}}}
{"type": "BOOKMARK", "object": {"metadata": {"resourceVersion": "2"}, "spec": {}}}
{"type": "MODIFIED", "object": {"metadata": {"name": "a", "resourceVersion": "3"}, "spec": {"ports": 1}}}
{"type": "DELETED", "object": {"metadata": {"name": "a", "resourceVersion": "4"}, "spec": {"clusterIP": "10.96.0.1"}}}
{"type": "DELETED", "object": {"metadata": {"name": "a", "resourceVersion": "5"}, "spec": {"ports": 1}}}
{"type": "ERROR", "object": {"kind": "Status", "metadata": {}, "status": "Failure", "code": 410}}
"#;
    let mut events = in_chunks(text, 7);
    let mut next = || block_on(read_event::<ServiceObject>(&mut events));
    for (version, is_there) in [
        ("1", Some(true)),
        ("2", None),
        ("3", None),
        ("4", Some(false)),
        ("5", Some(false)),
    ] {
        let (update, reached) = next().unwrap();
        let update = update.map(|update| matches!(update, Update::Changed(_, Some(_))));
        assert_eq!((reached.as_deref(), update), (Some(version), is_there));
    }
    assert!(is_out_of_reach(&next().unwrap_err()));
}

#[test]
fn only_a_timeout_over_the_version_leads_to_a_new_list() {
    let timeout = |text| kube::Error::Api(Status::failure(text, "Timeout").with_code(504).boxed());
    let too_new = timeout("Timeout: Too large resource version: 9, current: 7");
    assert!(is_out_of_reach(&too_new.into()));
    assert!(!is_out_of_reach(&timeout("request timed out").into()));
}
