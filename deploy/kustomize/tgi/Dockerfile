# docker build -t tgi-nonroot:3.3.7 deploy/kustomize/tgi
FROM ghcr.io/huggingface/text-generation-inference:3.3.7
# TGI's Python is installed under /root, where no other user can reach it.
RUN chmod o+x /root && chmod -R o+rX /root/.local
USER 10001:10001
