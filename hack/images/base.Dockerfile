# Stands in for python:3.11-slim-bookworm where no registry can be reached: Debian 12 with its own Python 3.11.
FROM scratch
ADD rootfs.tar /
# pip and uv would otherwise trust only their own list of authorities.
ENV PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin \
    LANG=C.UTF-8 \
    PIP_CERT=/etc/ssl/certs/ca-certificates.crt \
    SSL_CERT_FILE=/etc/ssl/certs/ca-certificates.crt
