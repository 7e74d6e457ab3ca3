name: prm
