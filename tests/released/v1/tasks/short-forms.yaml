version: 1
sandbox:
  rootfs: ./system
  env: [A=1, B=two]
network:
  allow: shop.test
setup: make
grader: echo 1
artifacts: report.txt
replay: ./recording.har
