//! Where a chain's parts meet.

use pi2_io::*;

use crate::support::*;

#[test]
fn every_range_is_read_whatever_the_parts_sizes_and_limits() {
    let clock = Virtual::default();
    let shapes = [(5000, 512, 3), (0, 1, 4), (8192, 4096, 2), (1, 1, 5), (12_289, 512, 3)];
    let data = shapes.map(|(size, ..)| noise(size as u64, size));
    let devices: [_; 5] = std::array::from_fn(|i| {
        let (_, alignment, depth) = shapes[i];
        let limits = Limits::new(alignment, 8192 + 1024 * i, depth).with_max_buffers(depth);
        Device::new(data[i].clone(), limits, &clock)
    });
    let chain = Chain::new(Vec::leak(devices.to_vec())).unwrap();
    let ranges = [0..5000, 8192..8192, 8192..16_384, 16_384..16_385, 20_480..32_769];
    assert_eq!([0, 1, 2, 3, 4].map(|i| chain.range(i).unwrap()), ranges);
    assert_eq!((chain.range(5), chain.size()), (None, 32_769));
    assert_eq!(chain.limits(), Limits::new(4096, 8192, 2).with_max_buffers(2));
    let located = [5000, 8192, 20_481, 36_864].map(|offset| chain.locate(offset));
    assert_eq!(located, [Some((0, 5000)), Some((2, 0)), Some((4, 1)), None]);

    let mut reader = reader_on(chain, &clock, 1 << 17);
    // Fetched together, so that reads of neighbouring parts are merged.
    for skipped in [0, 1, 4095, 4096, 4999, 20_000] {
        let tails = ranges.clone().map(|it| it.end.min(it.start + skipped)..it.end);
        let ids = tails.map(|tail| demand(&mut reader, tail));
        for (id, data) in ids.into_iter().zip(&data) {
            assert!(reader.wait(id).unwrap() == &data[data.len().min(skipped as usize)..]);
        }
        reader.release_all();
    }
    let all = demand(&mut reader, 0..32_769);
    let all = reader.wait(all).unwrap();
    assert!(ranges.iter().zip(&data).all(|(range, data)| part(all, range) == data));
    for (device, (size, alignment, _)) in devices.iter().zip(shapes) {
        let end = size.next_multiple_of(alignment) as u64;
        assert!(device.state().log.iter().all(|request| request.end <= end));
    }
}

#[test]
fn a_dead_or_failing_part_leaves_the_others_readable() {
    let clock = Virtual::default();
    let devices = [1, 2, 3].map(|i| Device::new(noise(i, 100), Limits::new(512, 512, 4), &clock));
    devices[0].state().hold = true;
    devices[1].state().bad = Some(7);
    let mut reader = reader_on(Chain::new(devices).unwrap(), &clock, 4096);
    let [dead, failing, sound] = [0, 512, 1024].map(|at| demand(&mut reader, at..at + 100));
    assert_eq!(reader.wait(sound).unwrap(), noise(3, 100));
    assert!(matches!(reader.wait(failing), Err(Error::Device { offset: 512, .. })));
    assert_eq!(reader.wait(dead), Err(Error::TimedOut { offset: 0 }));
}

#[test]
fn what_cannot_be_chained_is_named() {
    let device = |limits| Device::new(Vec::new(), limits, &Virtual::default());
    let unsuited = [Limits::new(4096, 4096, 1), Limits::new(512, 512, 1)].map(device);
    assert!(matches!(Chain::new(unsuited), Err(Error::Invalid(_))));
    let none = Chain::open([""; 0], Backend::Auto).unwrap_err();
    assert_eq!(none.to_string(), "a chain needs a part");

    let folder = folder();
    let paths = ["there", "missing"].map(|name| folder.path().join(name));
    std::fs::write(&paths[0], b"x").unwrap();
    let message = Chain::open(&paths, Backend::Auto).unwrap_err().to_string();
    assert!(message.starts_with(&format!("{}: cannot read the file", paths[1].display())));
}
