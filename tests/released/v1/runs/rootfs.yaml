version: 1
sandbox: {rootfs: ./system}
